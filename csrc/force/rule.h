// One force, ban or apply block. Its settings are fixed before it is opened.
#pragma once

#include <atomic>
#include <map>
#include <unordered_set>

#include "aten/layer.h"
#include "aten/serial.h"
#include "core/problem.h"

namespace convscope {

struct Pick {
  std::string algorithm;  // for any layer; may be empty
  std::map<std::string, std::string> by_layer;
};
using PickTable = std::unordered_map<Problem, Pick, ProblemHash>;

struct Rule {
  enum class Kind { Force, Ban, Apply };
  Kind kind = Kind::Force;
  const Serial serial = next_serial();

  ModelNames names;
  std::vector<std::string> patterns;      // none: every layer
  std::vector<int64_t> pattern_elements;  // weight sizes of the layers they match; none: unknown
  std::unordered_set<Problem, ProblemHash> problems;  // see scope_key; none: every problem
  std::array<bool, 3> passes = {true, true, true};

  std::vector<std::string> selectors;  // the one to force, or those to ban
  std::optional<int64_t> max_workspace;
  std::map<std::string, PickTable> picks;  // by device name; see pick_key
  bool picks_name_layers = false;

  bool fallback = false;  // let PyTorch choose where the rule cannot be kept
  bool check = false;     // try the algorithm on made-up data once

  bool opened_in_backward = false;
  // Saved-tensor hooks open at the time, as a checkpoint's are; and whether more were opened
  // inside.
  size_t hook_depth = 0;
  std::atomic<bool> encloses_hooks = false;

  std::atomic<bool> met_convolution = false, problem_matched = false;
  std::vector<std::atomic<bool>> patterns_matched;
  std::unordered_map<Problem, int64_t, ProblemHash> unseen;  // calls; guarded by state_mutex()
};

// Outermost first. Never changed once shared, and null rather than empty.
using RuleStack = std::shared_ptr<const std::vector<std::shared_ptr<Rule>>>;

// TF32 means nothing to other types.
inline Problem pick_key(Problem problem) {
  if (problem.dtype != DType::Float32) problem.allow_tf32 = true;
  return problem;
}

// A user who names a problem means it under any flags and at any address.
inline Problem scope_key(Problem problem) {
  const Problem plain;
  problem.alignment = plain.alignment;
  problem.deterministic = plain.deterministic;
  problem.allow_tf32 = plain.allow_tf32;
  return problem;
}

// A glob that matches the name, or the name of a module that contains it.
bool matches_layer(const std::string& pattern, const std::string& name);

}  // namespace convscope
