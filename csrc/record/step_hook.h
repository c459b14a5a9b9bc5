// Says that a step begins, before its first convolution runs or is replayed, and on that thread.
// A step hook is open only where timing was asked for, or while auto() waits for a pause.
#pragma once

#include <optional>
#include <span>
#include <utility>

#include "aten/process.h"
#include "record/steps.h"

namespace convscope {

struct StepStart {
  // Digests of the forward calls of the step that has just ended: of their layers alone, and of
  // their input sizes too. Steps that do the same work have the same digests.
  uint64_t layers = 0, sizes = 0;
  int gpu = -1;  // the last that convolved; negative if none has
};

// Safe to use from any thread.
class StepHook {
 public:
  virtual ~StepHook() = default;

  // Called with no lock held, and never in a backward, in a compile, or while any thread captures.
  // It may open and close blocks.
  virtual void step_begins(const StepStart& start) = 0;

  std::optional<StepStart> observe(const StepHint& hint, std::span<const int64_t> input_sizes,
                                   int device) {
    const std::lock_guard lock(state_mutex());
    if (device >= 0) current_.gpu = device;
    if (device == current_.gpu) ++calls;
    const int64_t step = counter_.observe(hint);
    if (hint.in_backward) return std::nullopt;
    std::optional<StepStart> start;
    if (std::exchange(step_, step) != step) start = std::exchange(current_, {.gpu = current_.gpu});
    mix(current_.layers, hint.identity);
    mix(current_.sizes, hint.identity);
    mix(current_.sizes, input_sizes);
    return start;
  }

  std::atomic<int64_t> calls = 0;           // on any thread; the CPU's only until a GPU convolves
  std::atomic<int64_t> captured_calls = 0;  // into CUDA graphs; `calls` counts their replays

 private:
  static void mix(uint64_t& digest, std::span<const int64_t> numbers) {
    for (int64_t number : numbers) digest = (digest + number + 1) * 0x9E3779B97F4A7C15;
  }

  StepCounter counter_;
  StepStart current_;
  int64_t step_ = 0;
};

}  // namespace convscope
