#include "force/epoch.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>

#include "aten/call.h"
#include "aten/device.h"
#include "aten/process.h"
#include "force/recent.h"

namespace convscope {
namespace {

// Compiling takes about half a second, and a pick seldom saves over two milliseconds a call.
constexpr int64_t kCallsWorthPreparing = 256;
// These are never forgotten, which could change an algorithm within a step. Later ones go without.
constexpr size_t kMostSizesPrepared = 65'536;

std::atomic<bool>& backward_ran_for(uint64_t thread) {
  static std::array<std::atomic<bool>, 1024> flags;
  return flags[thread % flags.size()];
}

struct ThreadSteps {
  LastingStepCounter counter;
  uint64_t outermost_rule = 0;
  Epoch epoch = newest_epoch;
};
thread_local ThreadSteps thread_steps;

}  // namespace

Epoch thread_epoch() { return thread_steps.epoch; }

bool in_custom_function() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

bool may_be_recomputed() {
  return in_custom_function() || !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

void note_backward_of(uint64_t thread) { backward_ran_for(thread) = true; }

bool follow_steps(const StepHint& hint, uint64_t outermost_rule, int device) {
  ThreadSteps& steps = thread_steps;
  const bool after_backward =
      backward_ran_for(at::RecordFunction::currentThreadId()).exchange(false);
  const bool in_new_block = std::exchange(steps.outermost_rule, outermost_rule) != outermost_rule;
  if (after_backward || in_new_block) steps.counter = {};
  // A checkpoint is recomputed in one epoch, so only its first convolution may begin another.
  if (steps.counter.begins_step(hint) && steps.epoch != newest_epoch &&
      (after_backward || !may_be_recomputed()) && !is_capturing(device)) {
    steps.epoch = newest_epoch;
  }
  return after_backward;
}

Epoch epoch_for(const Call& call, Epoch own) {
  if (call.device < 0) return own;
  thread_local Recent<Epoch> last_run;
  const size_t key = hash_on_device(ProblemHash()(call.problem), call.device);
  if (!is_capturing(call.device)) return last_run[key] = own;
  const Epoch* warmed = last_run.find(key);
  return warmed ? *warmed : own;
}

bool has_kept_coming(const Call& call, Epoch epoch) {
  if (call.problem.deterministic) return false;
  static auto& calls = *new Recent<int64_t>;
  static auto& prepared_from = *new std::unordered_map<size_t, Epoch>;
  const size_t key = hash_on_device(ProblemHash()(call.problem), call.device);
  const std::lock_guard lock(state_mutex());
  if (const auto found = prepared_from.find(key); found != prepared_from.end()) {
    return epoch >= found->second;
  }
  if (++calls[key] >= kCallsWorthPreparing && prepared_from.size() < kMostSizesPrepared) {
    prepared_from[key] = begin_epoch();
  }
  return false;
}

}  // namespace convscope
