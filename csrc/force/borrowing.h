// What a pick must pass before it runs at a size that it was not tuned for. Each throws Refused.
#pragma once

#include "aten/algorithm.h"
#include "force/decision.h"

namespace convscope {

// Counts the call. True until this thread has seen its size often enough to repay preparing for it.
// Under the determinism flags it stays true, or the bits would change mid-run.
bool is_new_size(const Call& call);

// Before it is built. `calls` counts those at this size that have gone without it.
void screen_borrowed(const Decision& decision, const Call& call, int64_t calls,
                     const AlgorithmId& id, Notes notes);

// After its first run, and before that result is used. This waits for the GPU.
void check_borrowed(const Algorithm& algorithm, const Decision& decision, const Call& call,
                    Tensors operands, const at::Tensor& result);

}  // namespace convscope
