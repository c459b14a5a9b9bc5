// What a pick must pass before it runs at a size that it was not tuned for. Each throws Refused.
#pragma once

#include "aten/algorithm.h"
#include "force/decision.h"

namespace convscope {

// Counts the call. True from the epoch after its size has come often enough to repay preparing for
// it. Under the determinism flags it stays false, or the bits would change mid-run.
bool has_kept_coming(const Call& call, Epoch epoch);

// Before it is built.
void screen_borrowed(const Decision& decision, const Call& call, const AlgorithmId& id,
                     Notes notes);

// After its first run, and before that result is used. This waits for the GPU.
void check_borrowed(const Algorithm& algorithm, const Decision& decision, const Call& call,
                    Tensors operands, const at::Tensor& result);

}  // namespace convscope
