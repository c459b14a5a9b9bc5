// Turns what the listener hears during one PyTorch call into an outcome for each of its passes.
//
// A pass with a cached plan is one execution. Any other begins by describing its operation, builds
// plans, and executes some; the last to succeed is the pick.
//
// It has two modes, because the first kind is nearly every call of a job and must cost next to
// nothing. It starts out only pointing at the description of each plan that runs (`cached_`). At
// the first sign of anything else, such as a search or a failure, `in_full` copies what it has
// heard into `passes_`, and from then on it keeps trials and times there.
#pragma once

#include <chrono>
#include <unordered_set>

#include "cudnn/legacy.h"
#include "record/outcome.h"

namespace convscope {

class CallListener {
 public:
  // Listens on this thread until destroyed. A backward call may have a second pass.
  explicit CallListener(const Problem& first, const Problem* second = nullptr);
  CallListener(const CallListener&) = delete;
  ~CallListener();

  static CallListener* current();

  void search_began(Operation operation);
  void plan_created(const void* plan);
  size_t pass_executing(const void* plan) const;
  size_t pass_of(Operation operation) const;
  // If `what` names a plan, it must last until the next is created.
  void executed(size_t pass, const Outcome& what, bool succeeded);
  void timed(float milliseconds);
  void legacy_found(Operation operation, const std::vector<LegacyResult>& results);

  const Problem& problem(size_t pass) const { return *problems_[pass]; }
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

  std::array<const Problem*, 2> problems_;
  size_t last_;
  std::array<const Outcome*, 2> cached_ = {};
  std::vector<Observed> passes_;  // empty until one does anything else
  size_t searching_ = 0;
};

}  // namespace convscope
