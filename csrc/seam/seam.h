// Our kernels for ATen's convolution operators.
//
// Changing the dispatcher's table while another thread convolves can crash, so they are registered
// once and never removed. With no block open they pass straight through.
#pragma once

namespace convscope {

void install_seam();

}  // namespace convscope
