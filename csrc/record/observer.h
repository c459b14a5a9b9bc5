// Turns what the tap hears during one PyTorch call into an outcome for each of its passes.
//
// A pass with a cached plan is one execution. Any other begins by describing its operation, builds
// plans, and executes some; the last to succeed is the pick.
#pragma once

#include <chrono>
#include <unordered_set>

#include "aten/call.h"
#include "core/legacy.h"
#include "record/outcome.h"

namespace convscope {

class Observer {
 public:
  // Listens on this thread until destroyed. The passes are in the order that PyTorch runs them.
  explicit Observer(const std::vector<Call>& calls);
  Observer(const Observer&) = delete;
  ~Observer();

  static Observer* current();

  void search_began(Operation operation);
  void plan_created(const void* plan);
  size_t pass_executing(const void* plan) const;
  size_t pass_of(Operation operation) const;
  // If `what` names a plan, it must last until the next is created.
  void executed(size_t pass, const Outcome& what, bool succeeded);
  void timed(float milliseconds);
  void legacy_found(Operation operation, const std::vector<LegacyResult>& results);

  const Problem& problem(size_t pass) const { return calls_[pass].problem; }
  const Outcome& conclude(size_t pass);  // with no backend if cuDNN did not run

  bool wants_cudnn_json = false;
  std::optional<std::string> label;  // if set, executions are labelled for profilers

 private:
  struct Observed {
    Outcome outcome;
    bool searched = false;
    std::chrono::steady_clock::time_point search_start;
    std::unordered_set<const void*> plans;
  };

  Observed& in_full(size_t pass);

  const std::vector<Call>& calls_;
  // In the steady state a pass only runs its cached plan, and nothing is copied or built.
  std::array<const Outcome*, 2> cached_ = {};
  std::vector<Observed> passes_;  // empty until one does anything else
  size_t searching_ = 0;
};

}  // namespace convscope
