// A convolution as a matrix product on tensor cores: pixels by taps and channels, times the filter.
//
// Every size is an argument, so nothing is planned or compiled for a new one. The source and the
// filter are channels-last, in whole vectors. The target is the result, in either layout. The host
// shares all but the product of two staged tiles.
//
// The matrix of pixels is never written out. Each vector of it is some pixel's channels at some
// tap, so a thread works out where that lies in the source and copies it to shared memory, or zeros
// if it lies in the padding. The copies are asynchronous and run two steps ahead of the product, in
// a ring of three stages, which hides the wait for memory. The sums leave through shared memory
// too: a tensor core scatters them over its lanes, and only there can they be lined up into whole
// vectors.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/common/element_kernels.h"
#elif __CUDA_ARCH__ < 800
#error "route:implicit_gemm needs a GPU of compute capability 8.0 or later"
#endif

namespace convscope::implicit_gemm {

using namespace elements;

constexpr int kThreads = 128, kStages = 3;
constexpr int kStepVectors = 4;  // of each row's sum, in one stage
constexpr int kRowsAtOnce = kThreads / kStepVectors;
constexpr int kNowhere = -(1 << 30);

// The kernels, by their tiles' pixels and channels. float32 results would not fit the largest's
// shared memory.
constexpr const char* kLargeKernel = "convscope_implicit_gemm_128x128";
constexpr const char* kMediumKernel = "convscope_implicit_gemm_128x64";
constexpr const char* kNarrowKernel = "convscope_implicit_gemm_128x32";
constexpr const char* kSmallKernel = "convscope_implicit_gemm_64x64";

// In backward_data, which runs `upward`, the places of one phase of the stride meet the same taps.
// A block keeps to one phase, and so multiplies nothing by the gaps.
struct PhasedAxis {
  int source, target, taps;  // lengths
  int stride, padding, dilation;
  int phases, places, tap_step;  // the last two within a phase
  Divisor phase_taps;
};

// Place q of a phase meets its jth tap at q * pace + origin + j * reach in the source.
struct Walk {
  int phase, first_tap, pace, origin, reach;
};

struct GemmArguments {
  const void *source, *filter, *bias;
  void* target;
  PhasedAxis axes[3];
  int upward, target_channels_last;
  int groups, targets;                             // the latter in one group
  Divisor vectors;                                 // of one group's source channels
  Offset group_stride, target_stride, tap_stride;  // in the filter
  unsigned pixels, pixel_tiles, channel_tiles;     // of one phase
  int steps;

  CONVSCOPE_INLINE Walk walk(const PhasedAxis& a, int phase) const {
    if (!upward) return {0, 0, a.stride, -a.padding, a.dilation};
    int tap = 0;
    while (tap < a.tap_step && (phase + a.padding - tap * a.dilation) % a.stride) ++tap;
    return {phase, tap < a.tap_step ? tap : a.taps, 1,
            (phase + a.padding - tap * a.dilation) / a.stride, -a.tap_step * a.dilation / a.stride};
  }
};

// In vectors. The twist spreads any eight rows over all the banks.
CONVSCOPE_INLINE int staged_at(int row, int vector) {
  return row * kStepVectors + (vector ^ (row >> 1 & 3));
}

template <class T>
CONVSCOPE_INLINE void copy_or_zero(Vector<T>* to, const T* base, Offset at, bool exists) {
#ifdef __CUDACC_RTC__
  asm volatile(
      "cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
      "l"(base + (exists ? at : 0)), "r"(exists ? 16 : 0));
#else
  *to = exists ? vector_at(base + at) : Vector<T>{};
#endif
}

// One thread's part in a tile of kPixels by kChannels.
template <class T, int kPixels, int kChannels>
struct TileThread {
  static constexpr int kStageVectors = (kPixels + kChannels) * kStepVectors;
  static constexpr int kPitch = kChannels + (sizeof(T) == 2 ? 2 : 1);  // an odd number of words
  static constexpr int kLoadBytes = kStages * kStageVectors * kWidestAccess;
  static constexpr int kStoreBytes = kPixels * (sizeof(Offset) + kPitch * sizeof(T));
  static constexpr int kSharedBytes = kLoadBytes > kStoreBytes ? kLoadBytes : kStoreBytes;
  static constexpr int kRows = kPixels / kRowsAtOnce;

  const GemmArguments& a;
  int thread, first_channel, group;
  unsigned first_pixel;
  Walk walks[3];
  int corners[kRows][3];
  Offset starts[kRows];

  CONVSCOPE_INLINE TileThread(const GemmArguments& arguments, unsigned block, int thread_in_block)
      : a(arguments), thread(thread_in_block) {
    first_channel = take(block, a.channel_tiles) * kChannels;
    CONVSCOPE_UNROLLED for (int i = 2; i >= 0; --i) {
      walks[i] = a.walk(a.axes[i], take(block, a.axes[i].phases));
    }
    first_pixel = take(block, a.pixel_tiles) * kPixels;
    group = block;
    CONVSCOPE_UNROLLED for (int row = 0; row < kRows; ++row) {
      unsigned pixel = first_pixel + row * kRowsAtOnce + thread / kStepVectors;
      const bool exists = pixel < a.pixels;
      int* const corner = corners[row];
      CONVSCOPE_UNROLLED for (int i = 2; i >= 0; --i) {
        corner[i] = take(pixel, a.axes[i].places) * walks[i].pace + walks[i].origin;
      }
      starts[row] = source_at(pixel, corner) + Offset(group) * a.vectors.value * kLanes<T>;
      if (!exists) corner[0] = kNowhere;
    }
  }

  CONVSCOPE_INLINE Offset source_at(Offset sample, const int* at) const {
    CONVSCOPE_UNROLLED for (int i = 0; i < 3; ++i) sample = sample * a.axes[i].source + at[i];
    return sample * (a.groups * a.vectors.value * kLanes<T>);
  }

  CONVSCOPE_INLINE void load(int step, Vector<T>* stage) const {
    const int column = thread % kStepVectors, top = thread / kStepVectors;
    const int vector = step * kStepVectors + column;
    int rest = a.vectors.into(vector), shifts[3], taps[3];
    const int channel = (vector - rest * a.vectors.value) * kLanes<T>;
    bool has_tap = true;
    CONVSCOPE_UNROLLED for (int i = 2; i >= 0; --i) {
      const PhasedAxis& axis = a.axes[i];
      const int outer = i ? axis.phase_taps.into(rest) : 0;
      const int j = rest - outer * axis.phase_taps.value;
      taps[i] = walks[i].first_tap + j * axis.tap_step;
      has_tap &= taps[i] < axis.taps;
      shifts[i] = j * walks[i].reach;
      rest = outer;
    }
    const Offset shift = source_at(0, shifts) + channel;
    CONVSCOPE_UNROLLED for (int row = 0; row < kRows; ++row) {
      bool inside = has_tap;
      CONVSCOPE_UNROLLED for (int i = 0; i < 3; ++i) {
        inside &= unsigned(corners[row][i] + shifts[i]) < unsigned(a.axes[i].source);
      }
      copy_or_zero(stage + staged_at(row * kRowsAtOnce + top, column),
                   static_cast<const T*>(a.source), starts[row] + shift, inside);
    }
    const int tap = (taps[0] * a.axes[1].taps + taps[1]) * a.axes[2].taps + taps[2];
    const Offset first = group * a.group_stride + (first_channel + top) * a.target_stride +
                         tap * a.tap_stride + channel;
    CONVSCOPE_UNROLLED for (int row = 0; row < kChannels; row += kRowsAtOnce) {
      copy_or_zero(stage + staged_at(kPixels + row + top, column), static_cast<const T*>(a.filter),
                   first + row * a.target_stride, has_tap && first_channel + top + row < a.targets);
    }
  }

  // After the last step, shared memory holds each pixel's offset in the target, and then the tile.
  CONVSCOPE_INLINE static T* tile_in(void* shared) {
    return reinterpret_cast<T*>(static_cast<Offset*>(shared) + kPixels);
  }

  CONVSCOPE_INLINE Number bias_of(int channel) const {
    channel += first_channel;
    const T* const biases = static_cast<const T*>(a.bias);
    return biases && channel < a.targets ? Number(biases[group * a.targets + channel]) : 0;
  }

  CONVSCOPE_INLINE Offset plane() const {
    return Offset(a.axes[0].target) * a.axes[1].target * a.axes[2].target;
  }

  CONVSCOPE_INLINE void locate(void* shared) const {
    if (thread >= kPixels) return;
    unsigned pixel = first_pixel + thread;
    bool exists = pixel < a.pixels;
    Offset place = 0, step = 1;
    CONVSCOPE_UNROLLED for (int i = 2; i >= 0; --i) {
      const int at = take(pixel, a.axes[i].places) * a.axes[i].phases + walks[i].phase;
      exists &= at < a.axes[i].target;
      place += at * step;
      step *= a.axes[i].target;
    }
    const Offset channels = a.groups * a.targets, channel = group * a.targets + first_channel;
    const Offset at = pixel * channels * step + (a.target_channels_last ? place * channels + channel
                                                                        : channel * step + place);
    static_cast<Offset*>(shared)[thread] = exists ? at : -1;
  }

  // Neighbouring threads take what lies side by side in the target.
  CONVSCOPE_INLINE void store(void* shared) const {
    const Offset* const places = static_cast<const Offset*>(shared);
    const T* const tile = tile_in(shared);
    T* const target = static_cast<T*>(a.target);
    const int channels = least(kChannels, a.targets - first_channel);
    if (a.target_channels_last) {
      const int channel = thread % kChannels;
      if (channel >= channels) return;
      for (int pixel = thread / kChannels; pixel < kPixels; pixel += kThreads / kChannels) {
        if (places[pixel] >= 0) target[places[pixel] + channel] = tile[pixel * kPitch + channel];
      }
      return;
    }
    const int pixel = thread % kPixels;
    const Offset place = places[pixel], step = plane();
    if (place < 0) return;
    for (int channel = thread / kPixels; channel < channels; channel += kThreads / kPixels) {
      target[place + channel * step] = tile[pixel * kPitch + channel];
    }
  }
};

#ifdef __CUDACC_RTC__

// Sixteen rows of two vectors, as four 8x8 matrices. Each lane names one row of one.
CONVSCOPE_INLINE void load_fragments(unsigned (&words)[4], const Vector<Element>* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(unsigned(__cvta_generic_to_shared(row))));
#ifdef CONVSCOPE_FLOAT32  // or the tensor core would truncate
  for (unsigned& word : words)
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
}

#if defined(CONVSCOPE_FLOAT16)
#define CONVSCOPE_MMA "m16n8k16.row.col.f32.f16.f16.f32"
#elif defined(CONVSCOPE_BFLOAT16)
#define CONVSCOPE_MMA "m16n8k16.row.col.f32.bf16.bf16.f32"
#else
#define CONVSCOPE_MMA "m16n8k8.row.col.f32.tf32.tf32.f32"
#endif

CONVSCOPE_INLINE void multiply_add(float (&sums)[4], const unsigned (&a)[4], unsigned b0,
                                   unsigned b1) {
  asm("mma.sync.aligned." CONVSCOPE_MMA
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Each of the four warps takes a quarter of the tile.
template <int kPixels, int kChannels>
CONVSCOPE_INLINE void run_block(const GemmArguments& a) {
  using Self = TileThread<Element, kPixels, kChannels>;
  constexpr int kDown = kPixels / 32, kAcross = kChannels / 16;
  extern __shared__ uint4 shared[];
  const Self each(a, blockIdx.x, threadIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int top = warp / 2 * (kPixels / 2), left = warp % 2 * (kChannels / 2);
  const auto stage = [&](int index) {
    return reinterpret_cast<Vector<Element>*>(shared) + index * Self::kStageVectors;
  };
  const auto fetch = [&](int step, int index) {
    if (step < a.steps) each.load(step, stage(index));
    asm volatile("cp.async.commit_group;");
  };

  float sums[kDown][kAcross][4] = {};
  CONVSCOPE_UNROLLED for (int step = 0; step < kStages - 1; ++step) fetch(step, step);
  CONVSCOPE_ROLLED
  for (int step = 0, now = 0, done = kStages - 1; step < a.steps; ++step) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncthreads();
    fetch(step + kStages - 1, done);
    CONVSCOPE_UNROLLED for (int pair = 0; pair < kStepVectors; pair += 2) {
      const int vector = pair + lane / 16;
      unsigned pixels[kDown][4], weights[4];
      CONVSCOPE_UNROLLED for (int i = 0; i < kDown; ++i) {
        load_fragments(pixels[i], stage(now) + staged_at(top + 16 * i + lane % 16, vector));
      }
      CONVSCOPE_UNROLLED for (int j = 0; j < kAcross; j += 2) {
        load_fragments(weights, stage(now) + staged_at(kPixels + left + 8 * j + lane % 16, vector));
        CONVSCOPE_UNROLLED for (int i = 0; i < kDown; ++i) {
          multiply_add(sums[i][j], pixels[i], weights[0], weights[2]);
          multiply_add(sums[i][j + 1], pixels[i], weights[1], weights[3]);
        }
      }
    }
    done = now;
    now = now == kStages - 1 ? 0 : now + 1;
  }
  __syncthreads();

  each.locate(shared);
  CONVSCOPE_UNROLLED for (int j = 0; j < kAcross; ++j) {
    const int channel = left + 8 * j + lane % 4 * 2;
    const float biases[] = {each.bias_of(channel), each.bias_of(channel + 1)};
    CONVSCOPE_UNROLLED for (int i = 0; i < kDown; ++i) {
      CONVSCOPE_UNROLLED for (int k = 0; k < 4; ++k) {
        const int pixel = top + 16 * i + lane / 4 + k / 2 * 8;
        Self::tile_in(shared)[pixel * Self::kPitch + channel + k % 2] =
            sums[i][j][k] + biases[k % 2];
      }
    }
  }
  __syncthreads();
  each.store(shared);
}

#define CONVSCOPE_TILE(pixels, channels)                                                       \
  extern "C" __global__ __launch_bounds__(                                                     \
      kThreads, 2) void convscope_implicit_gemm_##pixels##x##channels(const GemmArguments a) { \
    run_block<pixels, channels>(a);                                                            \
  }

// Each is compiled alone: see sources.h.
#ifdef convscope_implicit_gemm_128x128
CONVSCOPE_TILE(128, 128)
#endif
#ifdef convscope_implicit_gemm_128x64
CONVSCOPE_TILE(128, 64)
#endif
#ifdef convscope_implicit_gemm_128x32
CONVSCOPE_TILE(128, 32)
#endif
#ifdef convscope_implicit_gemm_64x64
CONVSCOPE_TILE(64, 64)
#endif

#endif

}  // namespace convscope::implicit_gemm
