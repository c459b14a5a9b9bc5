// Keeps changes of algorithm between steps.
//
// Whatever would change one while the same blocks are open (a new table of picks, a size that has
// kept coming, another try at a pick that failed) begins an epoch, and holds only for calls of that
// epoch or later. A thread moves to the newest epoch where one of its steps begins. A backward pass
// and a recomputation have the epoch of their forward, whichever thread runs them and however late.
#pragma once

#include <atomic>
#include <cstdint>

#include "record/steps.h"

namespace convscope {

using Epoch = uint64_t;

inline std::atomic<Epoch> newest_epoch = 0;
inline Epoch begin_epoch() { return ++newest_epoch; }

struct Call;

// That of this thread's forward passes.
Epoch thread_epoch();

// For a forward that is no recomputation. `outermost_rule` is that rule's serial, or zero.
// Returns whether it is the thread's first since a backward.
bool follow_steps(const StepHint& hint, uint64_t outermost_rule, int device);
// `thread` made the forward, and is numbered as autograd numbers it.
void note_backward_of(uint64_t thread);

// Whether this thread is within a checkpoint or a custom function, which may run its calls again.
bool may_be_recomputed();
bool in_custom_function();

// A call that a CUDA graph captures has the epoch in which this thread last ran its problem, so it
// runs what the job has warmed up. Any other keeps its own.
Epoch epoch_for(const Call& call, Epoch own);

// Counts the call. True from the epoch after its size has come often enough to repay preparing for
// it. Under the determinism flags it stays false, or the bits would change mid-run.
bool has_kept_coming(const Call& call, Epoch epoch);

inline size_t hash_on_device(size_t hash, int device) { return hash + 0x9E3779B97F4A7C15 * device; }

}  // namespace convscope
