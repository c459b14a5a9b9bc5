// What the routes' kernels share. NVRTC is given this file before each of the others.
//
// All of them are compiled twice, so they include nothing else. The host compiler makes a slow
// version, with which the same index arithmetic is tested with no GPU.
#pragma once

#ifdef __CUDACC_RTC__
#define CONVSCOPE_INLINE __device__ __forceinline__
#define CONVSCOPE_UNROLLED _Pragma("unroll")
#define CONVSCOPE_ROLLED _Pragma("unroll 1")
#else
#define CONVSCOPE_INLINE inline
#define CONVSCOPE_UNROLLED
#define CONVSCOPE_ROLLED
#endif

namespace convscope::elements {

using Offset = long long;

// Sums are Numbers, and tensors hold Elements.
#if !defined(__CUDACC_RTC__) || defined(CONVSCOPE_FLOAT64)
using Number = double;
#else
using Number = float;
#endif

#if defined(CONVSCOPE_FLOAT16) || defined(CONVSCOPE_BFLOAT16)
// One of the two values in a word.
CONVSCOPE_INLINE float half_of(unsigned word, int which) {
#ifdef CONVSCOPE_FLOAT16
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(word >> 16 * which)));
  return value;
#else
  return __uint_as_float(which ? word & 0xffff0000 : word << 16);
#endif
}

struct Element {
  Element() = default;
  CONVSCOPE_INLINE Element(float value) {
#ifdef CONVSCOPE_FLOAT16
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#elif __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const unsigned wide = __float_as_uint(value);
    bits = value == value ? (wide + 0x7fff + (wide >> 16 & 1)) >> 16 : 0x7fff;
#endif
  }
  CONVSCOPE_INLINE operator float() const { return half_of(bits, 0); }

  unsigned short bits;
};
#else
using Element = Number;
CONVSCOPE_INLINE float half_of(unsigned, int) { return 0; }  // named, and never called
#endif

constexpr int kWidestAccess = 16;  // bytes

template <class T, int N>
struct alignas(N * sizeof(T) < kWidestAccess ? N * sizeof(T) : kWidestAccess) Run {
  T items[N];
};

// The memory-bound kernels move whole aligned vectors. They may read all of one that a tensor only
// shares, which cannot cross into another page.
template <class T>
constexpr int kLanes = kWidestAccess / sizeof(T);
template <class T>
using Vector = Run<T, kLanes<T>>;

// They are structs of arguments with kPhases steps, between which a block's threads meet.
constexpr int kBlockThreads = 256;

template <class T>
CONVSCOPE_INLINE T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
CONVSCOPE_INLINE Vector<T> vector_at(const T* address) {
#ifdef __CUDACC_RTC__  // as words, or each half would get a register of its own
  union {
    uint4 words;
    Vector<T> vector;
  } both = {*reinterpret_cast<const uint4*>(address)};
  return both.vector;
#else
  Vector<T> vector;
  __builtin_memcpy(static_cast<void*>(&vector), address, sizeof vector);
  return vector;
#endif
}

template <class T>
CONVSCOPE_INLINE void put_vector(T* address, const Vector<T>& vector) {
#ifdef __CUDACC_RTC__
  union {
    Vector<T> vector;
    uint4 words;
  } both = {vector};
  *reinterpret_cast<uint4*>(address) = both.words;
#else
  __builtin_memcpy(static_cast<void*>(address), &vector, sizeof vector);
#endif
}

// The elements between this one and the start of its vector.
template <class T>
CONVSCOPE_INLINE int lead_of(const T* address) {
  return reinterpret_cast<unsigned long long>(address) % kWidestAccess / sizeof(T);
}

// Divides by multiplying. Exact while the number times the divisor is under 2^31.
struct Divisor {
  int value;
  unsigned inverse;  // 2^31 / value, rounded up

  CONVSCOPE_INLINE int into(int number) const {
    return static_cast<unsigned long long>(unsigned(number)) * inverse >> 31;
  }
};

#ifdef __CUDACC_RTC__

// Blocks go from a tensor's end, which the last kernel has left in the cache, to its start, which
// the next one reads first.
template <class Kernel>
CONVSCOPE_INLINE void run_phases(const Kernel& kernel) {
  extern __shared__ uint4 shared[];
  CONVSCOPE_UNROLLED for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    if (phase) __syncthreads();
    kernel.template step<Element>(phase, gridDim.x - 1 - blockIdx.x, threadIdx.x, shared);
  }
}

#define CONVSCOPE_PHASED_KERNEL(name, Kernel)                                             \
  extern "C" __global__ __launch_bounds__(kBlockThreads) void name(const Kernel kernel) { \
    run_phases(kernel);                                                                   \
  }

#endif

}  // namespace convscope::elements
