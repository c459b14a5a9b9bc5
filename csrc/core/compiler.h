// Turns CUDA source into something that the driver can load, with NVRTC. It needs no GPU.
#pragma once

#include <string>
#include <vector>

namespace convscope {

// What to ask NVRTC for, on a GPU that may be newer than it: "sm_90" for machine code, or
// "compute_90" for PTX, which the driver finishes. Throws Refused if the GPU is older than `known`.
std::string nvrtc_target(int architecture, const std::vector<int>& known);

// Throws Refused if it does not compile.
std::string compile_kernels(const std::string& source, int architecture);

}  // namespace convscope
