// What ran for one pass of one call, and why.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "aten/serial.h"
#include "core/ids.h"

namespace convscope {

struct Trial {
  std::string algorithm;
  int64_t workspace_bytes = 0;
  std::optional<double> microseconds;  // PyTorch's own figure
  bool failed = false;
};

// As in python/convscope/values/words.py. The first three that follow Unknown are PyTorch's doing.
enum class Chosen : char {
  Unknown,
  Heuristic,
  Autotuned,
  Cached,
  Forced,
  Ban,
  Pick,
  Unseen,
  Fallback,
  Nearby
};

inline const char* name_of(Chosen chosen) {
  return std::array{
      "",    "heuristic", "autotuned", "cached",   "forced",
      "ban", "pick",      "unseen",    "fallback", "nearby"}[static_cast<size_t>(chosen)];
}

struct Outcome {
  static Outcome of(const AlgorithmId& id, Notes notes, std::optional<int64_t> workspace_bytes) {
    Outcome outcome;
    outcome.backend = !id.routes.empty()                     ? "route"
                      : id.kind == AlgorithmId::Kind::Engine ? "cudnn"
                      : id.kind == AlgorithmId::Kind::Legacy ? "cudnn_legacy"
                                                             : "native";
    outcome.algorithm = id.text();
    outcome.notes = notes;
    outcome.workspace_bytes = workspace_bytes;
    return outcome;
  }

  Serial plan = 0;  // set if every call of one cached plan, PyTorch's or ours, has this outcome
  std::string backend;
  std::string algorithm;  // empty if unknown
  Notes notes = 0;
  std::optional<int64_t> workspace_bytes;
  Chosen chosen = Chosen::Unknown;
  std::string reason;                  // why the algorithm is unknown, or why a rule was not kept
  std::vector<int64_t> borrowed_from;  // the input that a nearby pick was timed at
  std::vector<Trial> trials;
  double tuning_seconds = 0;
  double planning_seconds = 0;  // of a search by the heuristic
  std::string cudnn_json;
};

}  // namespace convscope
