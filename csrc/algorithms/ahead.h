// Compiles kernels before they are needed, and leaves them in the cache on disk.
//
// This touches no GPU. Many threads may call it at once, and then share the work. What does not
// compile is left for the route itself to report.
#pragma once

#include <stop_token>

#include "core/ids.h"
#include "core/problem.h"

namespace convscope {

// For a tune: the bench's own kernels, and those of all the routes that it tries.
void compile_ahead(const Problem& problem, bool any_size_too, int architecture);

// For a pick. Nothing is begun after the stop.
void compile_ahead_for(const Problem& problem, const AlgorithmId& id, int architecture,
                       const std::stop_token& stop);

}  // namespace convscope
