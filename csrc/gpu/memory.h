// Memory on the GPU or the CPU, from the caller's allocator, with guard bytes on both sides.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "core/problem.h"

namespace convscope {

// Where work runs. On a GPU, that device must be current.
struct Place {
  bool gpu = true;
  cudaStream_t stream = nullptr;
  std::function<std::shared_ptr<void>(size_t bytes)> allocate;  // throws Refused when out of memory

  void set(void* data, int byte, size_t bytes) const;
  void write(void* data, const void* host, size_t bytes) const;  // done with `host` on return
  void read(void* host, const void* data, size_t bytes) const;   // waits for the stream
  void synchronize() const;
};

class GuardedBuffer {
 public:
  GuardedBuffer() = default;
  // Below kFullAlignment, data() has exactly the given alignment and no more.
  GuardedBuffer(const Place& place, size_t bytes, int64_t alignment = kFullAlignment);

  void* data() const { return data_; }
  size_t bytes() const { return bytes_; }

  // Guards the first `used` bytes, and fills them with NaN so that what is not written shows.
  void poison(const Place& place, size_t used) const;
  bool guards_hold(const Place& place, size_t used) const;

 private:
  std::shared_ptr<void> block_;
  char* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace convscope
