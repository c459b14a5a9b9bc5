// Compiles the routes' kernels before they are needed.
#pragma once

#include "core/problem.h"

namespace convscope {

// Leaves what this problem's routes would compile in the cache on disk. It touches no GPU, and many
// threads may call it at once. What does not compile is left for the route itself to report.
void compile_ahead(const Problem& problem, bool any_size_too, int architecture);

}  // namespace convscope
