#pragma once

#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <stdexcept>
#include <string>

namespace convscope {

// This algorithm cannot run this problem. The process is unharmed and another may be tried.
struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A CUDA call failed. The context may be poisoned.
struct DeviceFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(cudnnStatus_t status, const char* step);  // throws Refused, with cuDNN's reason
void check(cudaError_t status, const char* step);    // throws DeviceFault

}  // namespace convscope
