// Tells where a program's steps begin, from its convolutions alone.
//
// A step begins with the first forward after a backward. In inference it begins when the
// convolution that opened the last one comes round again.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace convscope {

struct StepHint {
  bool in_backward = false;  // a backward pass, or a recomputation
  bool builds_graph = false;
  std::array<int64_t, 6> identity = {};  // the same for each call of one layer
};

class StepCounter {
 public:
  // Returns the number of the step that this call belongs to, from 1.
  int64_t observe(const StepHint& hint) {
    if (hint.in_backward) {
      after_backward_ = true;
      return steps_ = steps_ ? steps_ : 1;
    }
    if (steps_ == 0 || after_backward_) {
      opener_ = hint.identity;
      repeats_ = 0;
      after_backward_ = expects_backward_ = false;
      ++steps_;
    } else if (hint.identity == opener_) {
      if (!expects_backward_ || repeats_ >= kPatience) {
        ++steps_;
      } else if (++repeats_ == kPatience) {
        steps_ += kPatience;
      }
    }
    expects_backward_ |= hint.builds_graph;
    return steps_;
  }

 private:
  // A model may run several times before one backward. Past this, it is inference that was not
  // wrapped in no_grad, and the repeats were steps.
  static constexpr int64_t kPatience = 8;

  std::array<int64_t, 6> opener_ = {};
  int64_t steps_ = 0, repeats_ = 0;
  bool after_backward_ = false, expects_backward_ = false;
};

// For the forward calls of a job whose very first convolution may never come again. After many
// calls with no new step, steps begin at the earliest layer that has come again.
class LastingStepCounter {
 public:
  bool begins_step(const StepHint& hint) {
    const size_t place = std::ranges::find(layers_, hint.identity) - layers_.begin();
    if (place < layers_.size()) {
      recurring_ = std::min(recurring_, place);
    } else if (place < kMostLayers) {
      layers_.push_back(hint.identity);
    }
    if (++calls_ > kLongestStep && place < kMostLayers && place == recurring_) {
      counter_ = {};
      step_ = 0;
    }
    const int64_t step = counter_.observe(hint);
    if (std::exchange(step_, step) == step) return false;
    layers_.clear();
    recurring_ = kMostLayers;
    calls_ = 0;
    return true;
  }

 private:
  static constexpr int64_t kLongestStep = 1024;
  static constexpr size_t kMostLayers = 128;

  StepCounter counter_;
  std::vector<std::array<int64_t, 6>> layers_;  // of this step, in the order first seen
  size_t recurring_ = kMostLayers;
  int64_t step_ = 0, calls_ = 0;
};

}  // namespace convscope
