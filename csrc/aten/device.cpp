#include "aten/device.h"

#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "core/errors.h"

// The headers that declare these need parts of the CUDA toolkit that torch's wheels leave out.
namespace at::native {
cudnnHandle_t getCudnnHandle();
}
namespace at::cuda {
cudaDeviceProp* getDeviceProperties(c10::DeviceIndex device);
c10::Allocator* getCUDADeviceAllocator();
}  // namespace at::cuda

namespace convscope {

std::string device_name(int device) {
  return device < 0 ? "cpu" : at::cuda::getDeviceProperties(device)->name;
}

int device_architecture(int device) {
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(device);
  return 10 * properties->major + properties->minor;
}

GpuLimits gpu_limits(int device) {
  if (device < 0) return {90, 3, 99 << 10};
  const cudaDeviceProp* properties = at::cuda::getDeviceProperties(device);
  return {device_architecture(device), properties->multiProcessorCount,
          static_cast<int>(properties->sharedMemPerBlockOptin)};
}

cudnnHandle_t current_cudnn_handle() { return at::native::getCudnnHandle(); }

Place current_place(int device) {
  const bool gpu = device >= 0;
  c10::Allocator* allocator = gpu ? at::cuda::getCUDADeviceAllocator() : c10::GetCPUAllocator();
  const auto allocate = [allocator, gpu](size_t bytes) {
    try {
      const auto block = std::make_shared<c10::DataPtr>(allocator->allocate(bytes));
      return std::shared_ptr<void>(block, block->get());
    } catch (const c10::Error& error) {
      // The CPU's allocator has no class of error for it.
      if (gpu && !dynamic_cast<const c10::OutOfMemoryError*>(&error)) throw;
      throw Refused("out of memory for " + std::to_string(bytes >> 20) + " MiB",
                    Refused::Cause::OutOfMemory);
    }
  };
  return {gpu, gpu ? c10::cuda::getCurrentCUDAStream(device).stream() : nullptr, allocate};
}

bool is_capturing(int device) {
  // The default stream cannot capture, and asking would start a context on the current device.
  const cudaStream_t stream =
      device < 0 ? nullptr : c10::cuda::getCurrentCUDAStream(device).stream();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (stream) cudaStreamIsCapturing(stream, &status);
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace convscope
