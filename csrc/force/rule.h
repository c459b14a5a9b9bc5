// One block: a scope, and a force, a ban or an apply. Free of ATen, because the bindings make it.
#pragma once

#include <atomic>
#include <deque>
#include <unordered_set>
#include <variant>

#include "aten/layer.h"
#include "aten/process.h"
#include "force/coverage.h"
#include "force/epoch.h"
#include "picks/table.h"

namespace convscope {

// Which convolutions a rule covers.
struct Scope {
  ModelNames names;
  std::vector<std::string> patterns;      // none: every layer
  std::vector<int64_t> pattern_elements;  // weight sizes of the layers they match; none: unknown
  std::unordered_set<Problem, ProblemHash> problems;  // see scope_key; none: every problem
  std::array<bool, 3> passes = {true, true, true};
};

struct Force {
  Selector selector;
  bool check;  // try the algorithm on made-up data once
};

struct Ban {
  std::vector<Selector> selectors;
  std::optional<int64_t> max_workspace;
};

class Apply {
 public:
  std::shared_ptr<const PickTable> table(Epoch epoch) const {
    const std::lock_guard lock(state_mutex());
    if (tables_.empty()) return std::make_shared<PickTable>();
    auto entry = tables_.rbegin();
    while (entry->first > epoch && entry + 1 != tables_.rend()) ++entry;
    return entry->second;
  }

  // The first holds at once, and a later one from each thread's next step.
  void use(std::shared_ptr<const PickTable> table) {
    const std::lock_guard lock(state_mutex());
    tables_.emplace_back(tables_.empty() ? 0 : begin_epoch(), std::move(table));
    if (tables_.size() > kMostTables) tables_.pop_front();
  }

  bool nearby = false;     // sizes that were never tuned may run a nearby pick
  bool automatic = false;  // auto(): every other rule comes first, and no device is a surprise
  Coverage coverage;

 private:
  // Earlier ones serve the forwards that have yet to be recomputed.
  static constexpr size_t kMostTables = 16;

  std::deque<std::pair<Epoch, std::shared_ptr<const PickTable>>> tables_;
};

struct Rule {
  using Action = std::variant<Force, Ban, Apply>;

  Rule(Scope where, Action what, bool may_fall_back)
      : scope(std::move(where)), action(std::move(what)), fallback(may_fall_back) {}

  // Like first_time, for this block. A warning from an earlier one must not leave it silent.
  bool first_time_here(const std::string& text) const {
    return first_time(std::to_string(serial) + ' ' + text);
  }

  bool is_strict() const { return !fallback && std::holds_alternative<Apply>(action); }

  const Scope scope;
  Action action;
  const bool fallback;  // let PyTorch choose where the rule cannot be kept
  const Serial serial = next_serial();
  // It was opened for the life of a server, which may fork its workers.
  std::atomic<bool> passes_to_forks = false;

  // Where it was opened; see call_context.cpp. Saved-tensor hooks are what a checkpoint opens.
  bool opened_in_backward = false;
  size_t hook_depth = 0;
  std::atomic<bool> encloses_hooks = false;

  // What it has met, so that a scope that matched nothing can be reported.
  std::atomic<bool> met_convolution = false, problem_matched = false;
  std::vector<std::atomic<bool>> patterns_matched =
      std::vector<std::atomic<bool>>(scope.patterns.size());
};

// Outermost first. Never changed once shared, and null rather than empty.
using RuleStack = std::shared_ptr<const std::vector<std::shared_ptr<Rule>>>;

// A user who names a problem means it under any flags and at any address.
inline Problem scope_key(Problem problem) {
  const Problem plain;
  problem.alignment = plain.alignment;
  problem.deterministic = plain.deterministic;
  problem.allow_tf32 = plain.allow_tf32;
  problem.bias = plain.bias;
  return problem;
}

// A glob that matches the name, or the name of a module that contains it.
bool matches_layer(const std::string& pattern, const std::string& name);

}  // namespace convscope
