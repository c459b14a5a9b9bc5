#pragma once

#include "aten/algorithm.h"

namespace convscope {

// Multiplies batches of matrices under the convolution's TF32 setting, which ATen's own products
// would ignore for a flag of their own. `wide` keeps the result of half types in float32.
at::Tensor multiply(const Problem& problem, const at::Tensor& a, const at::Tensor& b,
                    bool wide = false);

}  // namespace convscope
