// A change of layout, in either direction. Sizes are arguments: one kernel serves a whole type.
//
// Shared memory holds a tile's planes just as they lie in the contiguous tensor, each as far into a
// vector as it is there. So planes of any length and at any address move in whole aligned vectors.
// On the channels-last side a thread keeps to a few adjacent channels, and walks along the pixels.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/common/element_kernels.h"
#endif

namespace convscope::elements {

template <class T>
CONVSCOPE_INLINE void start_copy(T* shared, const T* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(unsigned(__cvta_generic_to_shared(shared))),
      "l"(global));
#else
  put_run(shared, vector_at(global));
#endif
}

CONVSCOPE_INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

struct Transpose {
  static constexpr int kPhases = 2;
  static constexpr int kLineVectors = 8;  // of the cache

  void *planar, *interleaved;
  const void* bias;  // if any, on the way to the planes; it starts on a vector
  // The planar tensor's. The other may have more samples, and `pitch` channels; the rest are zeros.
  Offset samples, channels, pixels, pitch;

  int tile_channels, tile_pixels;
  Divisor channel_tiles, pixel_tiles;
  int width;           // of a thread's channels, which it moves in one access
  Divisor teams;       // the threads that share a pixel
  int pixels_at_once;  // in a block
  // Where a tile has whole planes, a vector's worth of them make one run. Otherwise each is a run.
  int run_planes;
  Divisor run_threads;  // whole lines' worth
  // With the skew, every further vector's worth of planes starts in another bank.
  int stage_pitch, skew;

  template <class T>
  struct Tile {
    T *planar, *interleaved, *stage;  // its corner in each
    Offset channel;
    int channels, padded_channels, pixels;
  };

  // Tiles follow each other along the channels, so that whole pixels are moved together.
  template <class T>
  CONVSCOPE_INLINE Tile<T> tile_of(unsigned block, void* shared) const {
    Tile<T> t;
    t.channel = Offset(take(block, channel_tiles)) * tile_channels;
    const Offset pixel = Offset(take(block, pixel_tiles)) * tile_pixels;
    t.planar = static_cast<T*>(planar) + (block * channels + t.channel) * pixels + pixel;
    t.interleaved = static_cast<T*>(interleaved) + (block * pixels + pixel) * pitch + t.channel;
    t.stage = static_cast<T*>(shared) + lead_of(t.planar);
    const bool exists = block < samples && t.channel < channels;
    t.channels = exists ? least<Offset>(channels - t.channel, tile_channels) : 0;
    t.padded_channels = least<Offset>(pitch - t.channel, tile_channels);
    t.pixels = least<Offset>(pixels - pixel, tile_pixels);
    return t;
  }

  template <class T>
  CONVSCOPE_INLINE T* staged(const Tile<T>& t, int channel) const {
    return t.stage + (channel * stage_pitch + (channel & -kLanes<T> & -skew));
  }

  // Calls visit(start in the tensor, start in the stage, length, the thread's place in its team).
  template <class T, class Visit>
  CONVSCOPE_INLINE void along_runs(const Tile<T>& t, int thread, Visit visit) const {
    const int first = run_threads.into(thread), place = thread - first * run_threads.value;
    const int at_once = run_threads.into(kBlockThreads) * run_planes;
    T* start = t.planar + first * run_planes * pixels;
    CONVSCOPE_ROLLED for (int c = first * run_planes; c < t.channels; c += at_once) {
      visit(start, staged(t, c), least(run_planes, t.channels - c) * t.pixels, place);
      start += at_once * pixels;
    }
  }

  // Where a thread's first vector lies from a run's start, so that a team moves whole lines.
  template <class T>
  CONVSCOPE_INLINE int first_vector(const T* start, int place, int earliest) const {
    const unsigned address = reinterpret_cast<unsigned long long>(start);
    const int at = place * kLanes<T> - address % (kLineVectors * kWidestAccess) / sizeof(T);
    return at < earliest ? at + run_threads.value * kLanes<T> : at;
  }

  // Calls kernel.walk<width>(tile, the thread's first channel, its first pixel).
  template <class T, int kWidth = kLanes<T>, class Kernel>
  CONVSCOPE_INLINE void along_pixels(const Tile<T>& t, int thread, const Kernel& kernel) const {
    if constexpr (kWidth > 1) {
      if (width < kWidth) return along_pixels<T, kWidth / 2>(t, thread, kernel);
    }
    const int pixel = teams.into(thread), channel = (thread - pixel * teams.value) * kWidth;
    if (pixel < pixels_at_once) kernel.template walk<kWidth>(t, channel, pixel);
  }
};

struct ToChannelsLast : Transpose {
  static constexpr const char* kName = "convscope_transpose_to_channels_last";

  template <int kWidth, class T>
  CONVSCOPE_INLINE void walk(const Tile<T>& t, int channel, int pixel) const {
    if (channel >= t.padded_channels) return;
    const T* from = staged(t, channel) + pixel;
    T* to = t.interleaved + (pixel * pitch + channel);
    const int real = t.channels - channel;
    CONVSCOPE_ROLLED for (; pixel < t.pixels; pixel += pixels_at_once) {
      Run<T, kWidth> run = {};
      if (real >= kWidth) {
        CONVSCOPE_UNROLLED for (int k = 0; k < kWidth; ++k) run.items[k] = from[k * stage_pitch];
      } else {
        CONVSCOPE_UNROLLED for (int k = 0; k < kWidth; ++k) {
          if (k < real) run.items[k] = from[k * stage_pitch];
        }
      }
      put_run(to, run);
      from += pixels_at_once;
      to += pixels_at_once * pitch;
    }
  }

  template <class T>
  CONVSCOPE_INLINE void step(int phase, unsigned block, int thread, void* shared) const {
    const Tile<T> t = tile_of<T>(block, shared);
    if (phase == 1) return along_pixels(t, thread, *this);
    along_runs(t, thread, [this](const T* from, T* to, int length, int place) {
      CONVSCOPE_ROLLED for (int at = first_vector(from, place, 1 - kLanes<T>); at < length;
                            at += run_threads.value * kLanes<T>) {
        start_copy(to + at, from + at);
      }
    });
    finish_copies();
  }
};

struct ToContiguous : Transpose {
  static constexpr const char* kName = "convscope_transpose_to_contiguous";

  template <int kWidth, class T>
  CONVSCOPE_INLINE void walk(const Tile<T>& t, int channel, int pixel) const {
    constexpr int kHeld = kWidth == kLanes<T> ? 4 : 8;
    if (channel >= t.channels) return;
    Run<T, kWidth> biases;  // adding a negative zero changes nothing, not even a zero's sign
    CONVSCOPE_UNROLLED for (int k = 0; k < kWidth; ++k) biases.items[k] = T(-0.0f);
    if (bias) biases = run_at<kWidth>(static_cast<const T*>(bias) + t.channel + channel);
    const T* from = t.interleaved + (pixel * pitch + channel);
    T* to = staged(t, channel) + pixel;
    CONVSCOPE_ROLLED while (pixel < t.pixels) {
      Run<T, kWidth> held[kHeld];
      CONVSCOPE_UNROLLED for (int i = 0; i < kHeld; ++i, from += pixels_at_once * pitch) {
        if (pixel + i * pixels_at_once < t.pixels) held[i] = run_at<kWidth>(from);
      }
      CONVSCOPE_UNROLLED for (int i = 0; i < kHeld; ++i, pixel += pixels_at_once) {
        if (pixel >= t.pixels) return;
        const Run<T, kWidth> run = plus(held[i], biases);
        CONVSCOPE_UNROLLED for (int k = 0; k < kWidth; ++k) to[k * stage_pitch] = run.items[k];
        to += pixels_at_once;
      }
    }
  }

  template <class T>
  CONVSCOPE_INLINE void step(int phase, unsigned block, int thread, void* shared) const {
    constexpr int lanes = kLanes<T>;
    const Tile<T> t = tile_of<T>(block, shared);
    if (phase == 0) return along_pixels(t, thread, *this);
    along_runs(t, thread, [this](T* to, const T* from, int length, int place) {
      CONVSCOPE_ROLLED for (int at = first_vector(to, place, 0); at + lanes <= length;
                            at += run_threads.value * lanes) {
        put_run(to + at, vector_at(from + at));
      }
      if (pixels % lanes == 0 || place >= lanes) return;
      // What lies before the first whole vector, and after the last.
      const int head = least(-lead_of(to) & (lanes - 1), length);
      const int tail = head + ((length - head) & -lanes) + place;
      if (place < head) to[place] = from[place];
      if (tail < length) to[tail] = from[tail];
    });
  }
};

// Each is compiled alone: see sources.h.
#ifdef convscope_transpose_to_channels_last
CONVSCOPE_PHASED_KERNEL(convscope_transpose_to_channels_last, ToChannelsLast, 6)
#endif
#ifdef convscope_transpose_to_contiguous
CONVSCOPE_PHASED_KERNEL(convscope_transpose_to_contiguous, ToContiguous, 6)
#endif

}  // namespace convscope::elements
