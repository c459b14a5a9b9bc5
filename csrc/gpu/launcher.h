// Compiles kernels with NVRTC and launches them, so no nvcc is needed.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace convscope {

class Kernel {
 public:
  Kernel() = default;
  Kernel(void* function, int device) : function_(function), device_(device) {}

  // Its device must be current. The argument types must be exactly the kernel's.
  template <class... Arguments>
  void operator()(unsigned blocks, unsigned threads, cudaStream_t stream,
                  Arguments... arguments) const {
    void* pointers[] = {&arguments...};
    launch(blocks, threads, stream, pointers);
  }

  Kernel with_shared(unsigned bytes) const {
    Kernel kernel = *this;
    kernel.shared_bytes_ = bytes;
    return kernel;
  }
  int blocks_at_once(int threads) const;  // on the whole device

 private:
  void launch(unsigned blocks, unsigned threads, cudaStream_t stream, void** arguments) const;

  void* function_ = nullptr;
  int device_ = 0;
  unsigned shared_bytes_ = 0;
};

// CUDA source, compiled for the current device and loaded for the life of the process.
class Module {
 public:
  explicit Module(const std::string& source);  // throws Refused if it does not compile

  Kernel operator[](const char* name) const;

 private:
  void* module_ = nullptr;
  int device_;
};

const char* core_source();                                  // kernels.h
Kernel core_kernel(const char* name);                       // from it, for the current device
constexpr unsigned kCoreBlocks = 2048, kCoreThreads = 256;  // for those that stride over an array

int device_attribute(cudaDeviceAttr attribute);  // of the current device
int current_architecture();                      // 90 for sm_90

}  // namespace convscope
