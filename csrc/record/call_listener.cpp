#include "record/call_listener.h"

#include <algorithm>
#include <utility>

namespace convscope {
namespace {

thread_local CallListener* current_listener = nullptr;

std::vector<Trial>::iterator find_trial(std::vector<Trial>& trials, const std::string& algorithm) {
  return std::find_if(trials.begin(), trials.end(),
                      [&](const Trial& trial) { return trial.algorithm == algorithm; });
}

}  // namespace

CallListener::CallListener(const Problem& first, const Problem* second)
    : problems_{&first, second}, last_(second ? 1 : 0) {
  current_listener = this;
}

CallListener::~CallListener() { current_listener = nullptr; }

CallListener* CallListener::current() { return current_listener; }

CallListener::Observed& CallListener::in_full(size_t pass) {
  if (passes_.empty()) {
    passes_.resize(last_ + 1);
    for (size_t i = 0; i <= last_; ++i) {
      if (cached_[i]) passes_[i].outcome = *std::exchange(cached_[i], nullptr);
    }
  }
  return passes_[pass];
}

size_t CallListener::pass_of(Operation operation) const {
  return operation_of(problem(0)) == operation ? 0 : last_;
}

void CallListener::search_began(Operation operation) {
  searching_ = pass_of(operation);
  Observed& pass = in_full(searching_);
  if (!pass.searched) pass.search_start = std::chrono::steady_clock::now();
  pass.searched = true;
}

void CallListener::plan_created(const void* plan) { in_full(searching_).plans.insert(plan); }

size_t CallListener::pass_executing(const void* plan) const {
  if (passes_.empty()) return cached_[0] ? last_ : 0;
  if (passes_[searching_].plans.count(plan)) return searching_;
  return passes_.front().outcome.backend.empty() ? 0 : last_;
}

void CallListener::executed(size_t index, const Outcome& what, bool succeeded) {
  if (passes_.empty() && succeeded && what.plan) {
    cached_[index] = &what;
    return;
  }
  Observed& pass = in_full(index);
  std::vector<Trial> trials = std::move(pass.outcome.trials);
  if (succeeded) pass.outcome = what;
  if (pass.searched) {
    // A trial is a warm-up and then a timed run. An execution after the timing starts another.
    const bool continues =
        !trials.empty() && trials.back().algorithm == what.algorithm && !trials.back().microseconds;
    if (!continues) trials.push_back({what.algorithm, what.workspace_bytes.value_or(0), {}, false});
    trials.back().failed = !succeeded;
    pass.outcome.tuning_seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - pass.search_start).count();
  }
  pass.outcome.trials = std::move(trials);
}

void CallListener::timed(float milliseconds) {
  auto& trials = in_full(searching_).outcome.trials;
  if (!trials.empty()) trials.back().microseconds = 1000.0 * milliseconds;
}

void CallListener::legacy_found(Operation operation, const std::vector<LegacyResult>& results) {
  const size_t index = pass_of(operation);
  for (const LegacyResult& result : results) {
    const bool ran = result.status == CUDNN_STATUS_SUCCESS;
    in_full(index).outcome.trials.push_back(
        {result.choice.id(problem(index)).text(), static_cast<int64_t>(result.workspace_bytes),
         ran ? std::optional(1000.0 * result.milliseconds) : std::nullopt, !ran});
  }
}

const Outcome& CallListener::conclude(size_t index) {
  if (cached_[index]) return *cached_[index];
  Outcome& outcome = in_full(index).outcome;
  if (outcome.backend.empty()) return outcome;
  auto& trials = outcome.trials;
  if (std::any_of(trials.begin(), trials.end(), [](const Trial& t) { return t.microseconds; })) {
    outcome.chosen = Chosen::Autotuned;
    // The last execution is the real call, not a trial.
    if (find_trial(trials, outcome.algorithm) < trials.end() - 1) trials.pop_back();
  } else {
    outcome.chosen = passes_[index].searched ? Chosen::Heuristic : Chosen::Cached;
    trials.clear();
    outcome.planning_seconds = std::exchange(outcome.tuning_seconds, 0);
  }
  return outcome;
}

}  // namespace convscope
