// What the timer's and the checks' kernels start from. The host compiler and NVRTC both read it, so
// it includes nothing and uses built-in types only.
#pragma once

#ifdef __CUDACC_RTC__
#define CONVSCOPE_SHARED __device__ inline
#else
#define CONVSCOPE_SHARED inline
#endif

namespace convscope::kernels {

using Index = long long;
using Bits = unsigned long long;

CONVSCOPE_SHARED Bits scramble(Bits value) {
  value = (value + 1) * 0x9E3779B97F4A7C15ull;
  value = (value ^ value >> 32) * 0xD6E8FEB86659FD93ull;
  value = (value ^ value >> 32) * 0xD6E8FEB86659FD93ull;
  return value ^ value >> 32;
}

#ifdef __CUDACC_RTC__
__device__ inline Index first_index() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline Index index_step() { return Index(gridDim.x) * blockDim.x; }
#endif

}  // namespace convscope::kernels
