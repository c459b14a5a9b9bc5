// Compiles kernels before they are needed, and leaves them in the cache on disk.
//
// This touches no GPU. Many threads may call it at once, and then share the work. What does not
// compile is left for the route itself to report.
#pragma once

#include <stop_token>

#include "core/ids.h"
#include "core/problem.h"

namespace convscope {

// For a tune: the bench's own kernels, and those of the first few configurations of every route
// that is not named in `without`.
void compile_ahead(const Problem& problem, size_t configs, const std::vector<std::string>& without,
                   int device);

// For a pick. Nothing is begun after the stop.
void compile_ahead_for(const Problem& problem, const AlgorithmId& id, int architecture,
                       const std::stop_token& stop);

// What any pick of this type may come to need: changes of layout, and the first-use checks.
void compile_support(DType dtype, int architecture);

}  // namespace convscope
