// The result check inside the user's process, at an algorithm's first use. What it finds outlasts
// the plan and serves every thread, so that none comes to another verdict.
#pragma once

#include "aten/algorithm.h"
#include "force/decision.h"

namespace convscope {

// The user asked for it, so it runs anyway. This warns, once a block, if it is wrong on test data,
// or loses NaN and Inf, or cannot be checked.
void check_forced(const Algorithm& algorithm, const Decision& decision, const CallContext& context,
                  const Call& call);

// Nobody chose it for this size, so this throws Refused if its first result is wrong, before the
// job gets that. It waits for the GPU, which a CUDA graph's capture does not allow.
void check_nearby(const Algorithm& algorithm, const Decision& decision, const Call& call,
                  Tensors operands, const at::Tensor& result);
bool nearby_was_checked(const Decision& decision, const Call& call);

// Tried once for each engine, type, layout and operation, since it is a habit of the kernel and
// not of the shape. False, with a warning, if it cannot be tried now.
bool loses_non_finite(const Algorithm& algorithm, const Call& call);

}  // namespace convscope
