// A fused call can run one of our algorithms only as separate kernels, and that has its price.
#pragma once

#include "aten/call.h"
#include "picks/pick.h"

namespace convscope {

// False for a pick that was tuned for speed alone, and is predicted to lose to the fused call.
bool is_worth_unfusing(const Pick& pick, const Call& call);

}  // namespace convscope
