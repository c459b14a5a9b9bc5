// The dispatcher hook: our kernels for ATen's convolution operators.
//
// It sits on `_convolution` and `convolution_backward`, at the CPU and CUDA keys. Eager, scripted
// and compiled code all come through there, with autocast done and the backend not yet chosen. So
// it is the one place that knows the problem, the layer and the backend, and can still run
// something else. Lower down, cuDNN sees only descriptors and never hears of native kernels. Higher
// up, Python misses the backward pass.
//
// Two kinds of call go around those operators. Some programs call cuDNN's own four, which get the
// same treatment. And Inductor's C++ wrapper calls the backward's kernel with no dispatcher, so
// that call is redirected as the listener's are.
//
// A backward runs on autograd's thread, often after the forward's blocks have closed. So a second
// kernel, at the autograd keys, tags each new node with the context of its forward.
//
// Changing the dispatcher's table while another thread convolves can crash, so the kernels are
// registered once and never removed. With no block open they pass straight through, to PyTorch's
// kernel or to one that another library had registered earlier.
#pragma once

#include <string>
#include <vector>

namespace convscope {

void install_hook();

// The operators, such as "convolution_backward on CUDA", for which another library has since
// registered a kernel over ours.
std::vector<std::string> overridden_kernels();

}  // namespace convscope
