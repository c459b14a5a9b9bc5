// Hands a call's real tensors to the checker of a recording.
#pragma once

#include "aten/call.h"
#include "aten/tensors.h"
#include "record/checker.h"
#include "record/outcome.h"

namespace convscope {

// As in python/convscope/values/words.py.
constexpr const char* kFusedBackend = "cudnn_fused";

// What one call read and made. A forward has `bias` and the output; a backward has the gradients.
struct CallTensors {
  Tensors operands, results;  // by Role
  at::Tensor bias, bias_gradient;
  Serial serial = next_serial();
};

// One pass that a recording has counted, to be checked once the whole call has been queued.
class DueCheck {
 public:
  DueCheck(Checker& checker, const Tallied& where, const Call& call, const Outcome& outcome);

  // Never throws: what stops a check becomes the row's reason for having none.
  void carry_out(const CallTensors& tensors) const;

 private:
  CheckedCall describe(const CallTensors& tensors) const;

  Checker* checker_;
  Tallied where_;
  Problem problem_;
  int device_;
  bool transforms_, fused_;
};

}  // namespace convscope
