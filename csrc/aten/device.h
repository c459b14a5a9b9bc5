// PyTorch's handle, stream and allocator, for csrc/core. A negative device is the CPU.
#pragma once

#include <string>

#include "cudnn/graph.h"
#include "gpu/memory.h"

namespace convscope {

struct GpuLimits {
  int architecture;  // 90 for sm_90
  int processors;
  int shared_bytes;  // the most that a block can ask for
};

std::string device_name(int device);
int device_architecture(int device);
GpuLimits gpu_limits(int device);  // the CPU acts out a small sm_90

// These need the device to be current.
cudnnHandle_t current_cudnn_handle();  // bound to the current stream
Place current_place(int device);
bool is_capturing(int device);

}  // namespace convscope
