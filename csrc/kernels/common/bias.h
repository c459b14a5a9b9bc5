// A bias and its gradient, with our own kernels. Tensors have four or five axes.
#pragma once

#include "aten/tensors.h"

namespace convscope {

// The tensor must be packed in one of the two layouts, and start on a vector.
void add_bias(const at::Tensor& tensor, const at::Tensor& bias);
// `gradient` is packed planes, or else packed in either layout and on a vector. `result` is packed.
void sum_for_bias(const at::Tensor& gradient, const at::Tensor& result);

std::vector<std::string> bias_sources(const Problem& problem);

}  // namespace convscope
