#include "gpu/memory.h"

#include <algorithm>
#include <cstring>

#include "core/errors.h"

namespace convscope {
namespace {

constexpr size_t kGuardBytes = 4096;  // a multiple of every allocator's alignment
constexpr unsigned char kGuardByte = 0xA5;
constexpr unsigned char kNanByte = 0xFF;  // all ones is a NaN in every floating-point type

}  // namespace

void Place::set(void* data, int byte, size_t bytes) const {
  if (gpu) {
    check(cudaMemsetAsync(data, byte, bytes, stream), "filling memory");
  } else {
    std::memset(data, byte, bytes);
  }
}

void Place::write(void* data, const void* host, size_t bytes) const {
  if (gpu) {
    check(cudaMemcpyAsync(data, host, bytes, cudaMemcpyHostToDevice, stream), "writing memory");
  } else {
    std::memcpy(data, host, bytes);
  }
}

void Place::read(void* host, const void* data, size_t bytes) const {
  if (gpu) {
    check(cudaMemcpyAsync(host, data, bytes, cudaMemcpyDeviceToHost, stream), "reading memory");
    synchronize();
  } else {
    std::memcpy(host, data, bytes);
  }
}

void Place::synchronize() const {
  if (gpu) check(cudaStreamSynchronize(stream), "running on the GPU");
}

GuardedBuffer::GuardedBuffer(const Place& place, size_t bytes, int64_t alignment)
    : block_(place.allocate(bytes + 2 * kGuardBytes + kFullAlignment)),
      data_(static_cast<char*>(block_.get()) + kGuardBytes + alignment % kFullAlignment),
      bytes_(bytes) {}

void GuardedBuffer::poison(const Place& place, size_t used) const {
  place.set(data_ - kGuardBytes, kGuardByte, kGuardBytes);
  place.set(data_, kNanByte, used);
  place.set(data_ + used, kGuardByte, kGuardBytes);
}

bool GuardedBuffer::guards_hold(const Place& place, size_t used) const {
  std::array<unsigned char, kGuardBytes> seen;
  for (const char* guard : {data_ - kGuardBytes, data_ + used}) {
    place.read(seen.data(), guard, kGuardBytes);
    if (std::count(seen.begin(), seen.end(), kGuardByte) != kGuardBytes) return false;
  }
  return true;
}

}  // namespace convscope
