// Compiles kernels with NVRTC and launches them, so no nvcc is needed.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <map>
#include <string>

namespace convscope {

constexpr unsigned kPlainSharedBytes = 48 << 10;  // that every GPU gives a block unasked

struct Grid {
  Grid(unsigned x, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}

  unsigned x, y, z;
};

class Kernel {
 public:
  // Its device must be current. The argument types must be exactly the kernel's.
  template <class... Arguments>
  void operator()(Grid blocks, unsigned threads, cudaStream_t stream,
                  Arguments... arguments) const {
    void* pointers[] = {&arguments...};
    launch(blocks, threads, stream, pointers);
  }

  Kernel with_shared(unsigned bytes) const;  // up to all that the GPU has for one block
  // On the whole device, with no dynamic shared memory. A kernel's `threads` must not vary.
  int blocks_at_once(int threads) const;

 private:
  friend class Module;

  struct Function {
    void* handle = nullptr;
    int device = 0;
    unsigned shared_allowed = kPlainSharedBytes;
    std::atomic<int> blocks_at_once = 0;
  };

  void launch(Grid blocks, unsigned threads, cudaStream_t stream, void** arguments) const;

  Function* function_ = nullptr;
  unsigned shared_bytes_ = 0;
};

// CUDA source, compiled for the current device. A CUDA graph may still hold a kernel, so no module
// is ever unloaded.
class Module {
 public:
  // The one cache of modules. `kind` is a constant, and `variant` tells that kind's sources apart,
  // so that `source` is called only the first time. Throws Refused if it does not compile.
  static const Module& cached(std::string_view kind, std::string variant,
                              const std::function<std::string()>& source);

  Kernel operator[](const char* name) const;  // `name` is a constant

 private:
  void* handle_ = nullptr;
  int device_ = 0;
  std::string refusal_;  // kept, or each call would compile again
  mutable std::map<std::string_view, Kernel::Function> functions_;
};

int device_attribute(cudaDeviceAttr attribute);  // of the current device
int current_architecture();                      // 90 for sm_90

}  // namespace convscope
