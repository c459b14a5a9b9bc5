// Our kernels for ATen's convolution operators.
//
// Changing the dispatcher's table while another thread convolves can crash, so they are registered
// once and never removed. With no block open they pass straight through.
#pragma once

#include <string>
#include <vector>

namespace convscope {

void install_hook();

// The operators, such as "convolution_backward on CUDA", for which another library has since
// registered a kernel over ours.
std::vector<std::string> overridden_kernels();

}  // namespace convscope
