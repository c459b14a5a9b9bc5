#pragma once

#include <optional>

#include "core/ids.h"
#include "core/json.h"

namespace convscope {

// cuDNN's rankings: the graph API's three, and the legacy API's.
enum class List { A, Fallback, B, Legacy };

// An algorithm that is on offer for one problem.
struct Candidate {
  AlgorithmId id;
  Notes notes = 0;
  std::map<List, int> ranks = {};  // its place in each list that has it, from 1
  std::string refusal = "";        // why cuDNN will not run it
  std::optional<int64_t> workspace_bytes = {};
  bool uses_cublas = false;  // said of a route

  // Policy::assess fills these in.
  bool allowed = true;
  std::string reason = "";       // why PyTorch would not pick it
  std::optional<int> turn = {};  // benchmark=False tries the lowest first

  Json to_json() const;
};

}  // namespace convscope
