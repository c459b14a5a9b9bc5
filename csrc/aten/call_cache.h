// forward_call and backward_calls, with their answers remembered for each thread. Asking PyTorch
// for its backend would otherwise be most of what recording costs.
#pragma once

#include "aten/call.h"

namespace convscope {

// Each answer holds until this thread asks again. A forward has one call, or none.
const std::vector<Call>& cached_forward_calls(const Arguments& arguments,
                                              const std::optional<at::Tensor>& bias,
                                              const Settings& settings);
const std::vector<Call>& cached_backward_calls(const Arguments& arguments,
                                               const at::Tensor& grad_output,
                                               std::array<bool, 3> mask);

}  // namespace convscope
