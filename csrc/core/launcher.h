// Compiles kernels.h with NVRTC on first use and launches its kernels, so no nvcc is needed.
#pragma once

#include <cuda_runtime_api.h>

namespace convscope {

void launch_untyped(const char* kernel, unsigned blocks, unsigned threads, cudaStream_t stream,
                    void** arguments);

// On the current device. The argument types must be exactly the kernel's.
template <class... Arguments>
void launch_kernel(const char* kernel, unsigned blocks, unsigned threads, cudaStream_t stream,
                   Arguments... arguments) {
  void* pointers[] = {&arguments...};
  launch_untyped(kernel, blocks, threads, stream, pointers);
}

int device_attribute(cudaDeviceAttr attribute);  // of the current device
int current_architecture();                      // 90 for sm_90

}  // namespace convscope
