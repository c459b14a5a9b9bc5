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

// Takes the lowest digit, in this base, off a number.
CONVSCOPE_INLINE int take(unsigned& number, unsigned base) {
  const unsigned digit = number % base;
  number /= base;
  return digit;
}

// A GPU moves a run as words, or each half would get a register of its own.
template <class T, int N>
union AsWords {
  Run<T, N> run;
  Run<unsigned, (N * sizeof(T) + 3) / 4> words;
};

template <int N, class T>
CONVSCOPE_INLINE Run<T, N> run_at(const T* address) {
#ifdef __CUDACC_RTC__
  if constexpr (N == 1) return {*address};
  AsWords<T, N> both;
  both.words = *reinterpret_cast<const decltype(both.words)*>(address);
  return both.run;
#else
  Run<T, N> run;
  __builtin_memcpy(static_cast<void*>(&run), address, sizeof run);
  return run;
#endif
}

template <class T, int N>
CONVSCOPE_INLINE void put_run(T* address, const Run<T, N>& run) {
#ifdef __CUDACC_RTC__
  if constexpr (N == 1) return void(*address = run.items[0]);
  const AsWords<T, N> both = {run};
  *reinterpret_cast<decltype(AsWords<T, N>::words)*>(address) = both.words;
#else
  __builtin_memcpy(static_cast<void*>(address), &run, sizeof run);
#endif
}

template <class T>
CONVSCOPE_INLINE Vector<T> vector_at(const T* address) {
  return run_at<kLanes<T>>(address);
}

// The elements between this one and the start of its vector.
template <class T>
CONVSCOPE_INLINE int lead_of(const T* address) {
  return reinterpret_cast<unsigned long long>(address) % kWidestAccess / sizeof(T);
}

// Each sum is rounded once, to T.
template <class T, int N>
CONVSCOPE_INLINE Run<T, N> plus(Run<T, N> run, const Run<T, N>& terms) {
#if defined(CONVSCOPE_FLOAT16) || (defined(CONVSCOPE_BFLOAT16) && __CUDA_ARCH__ >= 800)
  if constexpr (N > 1) {
    AsWords<T, N> a = {run}, b = {terms};
    CONVSCOPE_UNROLLED for (int i = 0; i < N / 2; ++i) {
#ifdef CONVSCOPE_FLOAT16
      asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a.words.items[i]) : "r"(b.words.items[i]));
#else
      constexpr unsigned ones = 0x3f803f80;
      asm("fma.rn.bf16x2 %0, %0, %2, %1;"
          : "+r"(a.words.items[i])
          : "r"(b.words.items[i]), "r"(ones));
#endif
    }
    return a.run;
  }
#endif
  CONVSCOPE_UNROLLED for (int k = 0; k < N; ++k) {
    run.items[k] = T(Number(run.items[k]) + Number(terms.items[k]));
  }
  return run;
}

// Divides a number under 2^31 by multiplying.
struct Divisor {
  int value, shift;
  unsigned inverse;  // 2^shift / value, rounded up

  CONVSCOPE_INLINE int into(int number) const {
    return static_cast<unsigned long long>(unsigned(number)) * inverse >> shift;
  }
};

CONVSCOPE_INLINE int take(unsigned& number, const Divisor& base) {
  const unsigned whole = number;
  number = base.into(whole);
  return whole - number * base.value;
}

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

#define CONVSCOPE_PHASED_KERNEL(name, Kernel, blocks)                                             \
  extern "C" __global__ __launch_bounds__(kBlockThreads, blocks) void name(const Kernel kernel) { \
    run_phases(kernel);                                                                           \
  }

#endif

}  // namespace convscope::elements
