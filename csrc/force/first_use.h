// The result check, inside the user's process. It runs on made-up tensors, and verdicts are kept.
#pragma once

#include "aten/algorithm.h"
#include "force/decision.h"

namespace convscope {

// Warns, once a block, if the algorithm is wrong or loses NaN and Inf, or cannot be checked.
void warn_if_faulty(const Algorithm& algorithm, const Decision& decision,
                    const CallContext& context, const Call& call);

// Tried once for each engine, type, layout and operation, since it is a habit of the kernel and
// not of the shape. False, with a warning, if it cannot be tried now.
bool loses_non_finite(const Algorithm& algorithm, const Call& call);

}  // namespace convscope
