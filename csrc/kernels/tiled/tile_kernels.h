// The forward pass, and backward_data as a forward pass with the filter turned over.
//
// A block makes one tile after another, in a step for each slice of the filter. Terms come in one
// order whatever the cuts, so all give the same bits. No tap is ever padded, so a NaN reaches no
// further than the filter.
//
// A team makes eight lines of 8 * kPixels pixels, in kChannels channels, as kPixels products of 64
// rows: the pth holds every pixel whose number leaves p when divided by kPixels. So each thread
// ends with kPixels neighbours in its registers, which it stores as they are.
//
// A stride in backward_data leaves gaps between the source's pixels. Along a row, a tap then meets
// only some of the products, and the others skip it. The other axes take a launch for each phase.
//
// No size is compiled in. The host shares all but the product itself.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/tiled/box_kernels.h"
#endif

namespace convscope::tiled {

constexpr int kLines = 8;

// The channel that a product's column stands for. With channels last, a thread's four columns in
// each sixteen are neighbours.
CONVSCOPE_INLINE int channel_of(int column, bool channels_last) {
  return channels_last ? (column & ~14) + (column & 6) * 2 + (column & 8) / 4 : column;
}

// Lays the filter out as the slices that the steps copy whole: [term][bundle][target channel]
// vectors, and then the biases as floats.
struct Packing {
  static constexpr const char* kName = "convscope_tiled_pack_filter";
  static constexpr int kPhases = 1;

  const void *filter, *bias;
  void* packed;
  Offset first_tap, group_stride, target_stride, source_stride, tap_strides[3];  // in the filter
  int channels_last;
  int sources, targets, spread;  // the channels of one group
  int vectors, terms;            // in all; of one slice
  Divisor slice, channels, taps[3], slices, channel_tiles;
  Divisor own_sources;  // which are fewer if the source is gathered

  template <class T>
  CONVSCOPE_INLINE void step(int, unsigned block, int thread, void*) const {
    const int index = block * kBlockThreads + thread;
    if (index >= vectors) return;
    unsigned group = index, within = take(group, slice);
    const int first_term = take(group, slices) * terms;
    const int first_target = take(group, channel_tiles) * channels.value;
    const int past_terms = within - terms * 2 * channels.value;
    if (past_terms >= 0) {
      Vector<float> biases{};
      CONVSCOPE_UNROLLED for (int i = 0; i < 4; ++i) {
        const int target = first_target + channel_of(past_terms * 4 + i, channels_last);
        if (bias && target < targets) {
          biases.items[i] = static_cast<const T*>(bias)[group * targets + target];
        }
      }
      return put_run(static_cast<float*>(packed) + Offset(index) * 4, biases);
    }
    const int target = first_target + channel_of(take(within, channels), channels_last);
    unsigned pair = first_term + within / 2;
    Offset tap = first_tap;
    CONVSCOPE_UNROLLED for (int i = 2; i >= 0; --i) tap += take(pair, taps[i]) * tap_strides[i];
    const int first = first_channel_of(2 * pair + within % 2, kLanes<T>, spread);
    const T* const from =
        static_cast<const T*>(filter) + group * group_stride + target * target_stride + tap;
    Vector<T> weights;
    CONVSCOPE_UNROLLED for (int i = 0; i < kLanes<T>; ++i) {
      const int source = first + i * spread;
      unsigned gathered_tap = source;
      const Offset at = take(gathered_tap, own_sources) * source_stride;
      const bool exists = target < targets && source < sources;
      weights.items[i] = exists ? from[at + gathered_tap * tap_strides[2]] : T(0);
#ifdef CONVSCOPE_FLOAT32
      weights.items[i] = __uint_as_float(as_multiplied(__float_as_uint(weights.items[i])));
#endif
    }
    put_run(static_cast<T*>(packed) + Offset(index) * kLanes<T>, weights);
  }
};

// Places in shared memory are in vectors.
struct Tiling {
  static constexpr const char* kName = "convscope_tiled";

  Box box;
  Cuts cuts;
  const void* packed;
  void* target;
  Offset origin, sample_stride, channel_stride, pitches[3];  // of the target
  int targets;                                               // its channels in one group
  int aligned;  // whether each thread's pixels there, or with channels last its channels, are whole
                // runs
  int jobs;     // a tile in one tile of channels, which is the lowest digit
  Divisor channel_tiles;

  int loads, stages, first_box, first_slice, box_vectors, slice_vectors;
  int resident;  // whether each step's slice keeps a place of its own, from one tile to the next

  int line_at[3], line_offset;  // from one line to the next, in the target and in the box
  int team_at[kMostTeams][3], team_offset[kMostTeams];
  int offsets[kMostOffsets];  // in the box, by term and product

  template <class T>
  CONVSCOPE_INLINE const Vector<T>* slice_of(const Tile& tile, int channel_tile, int step) const {
    const int first = (tile.group * channel_tiles.value + channel_tile) * cuts.slices.value;
    return static_cast<const Vector<T>*>(packed) + (first + step) * slice_vectors;
  }

  CONVSCOPE_INLINE int box_place(int stage) const { return first_box + stage * box_vectors; }
  CONVSCOPE_INLINE int slice_place(int stage, int step) const {
    return first_slice + (resident ? step : stage) * slice_vectors;
  }
};

#ifdef CONVSCOPE_FLOAT16
#define CONVSCOPE_HALF "f16"
#elif defined(CONVSCOPE_BFLOAT16)
#define CONVSCOPE_HALF "bf16"
#endif

// A thread's part in a tile.
template <class T, class Sum, int kChannels, int kPixels>
struct Sums {
  static constexpr int kEach = kChannels / 2;

  Sum of[kPixels][kEach];

  CONVSCOPE_INLINE void start(const Vector<T>* end_of_slice, int thread) {
    const auto biases = reinterpret_cast<const float*>(end_of_slice);
    CONVSCOPE_UNROLLED for (int i = 0; i < kEach; i += 4) {
      const Run<float, 2> two = run_at<2>(biases + column_of(thread, i));
      CONVSCOPE_UNROLLED for (int k = 0; k < 4 * kPixels; ++k) {
        of[k / 4][i + k % 4] = two.items[k % 2];
      }
    }
  }

  // Its columns stand for the group's channels from `first`, of which those before `end` exist.
  CONVSCOPE_INLINE void store(const Tiling& a, const Tile& tile, int first, int end, int team,
                              int thread) const {
    const int* const size = a.cuts.size;
    first += channel_of(column_of(thread, 0), a.box.channels_last());
    T* const channel = static_cast<T*>(a.target) + a.origin + tile.sample * a.sample_stride +
                       (tile.group * a.targets + first) * a.channel_stride;
    CONVSCOPE_UNROLLED for (int line = 0; line < 4; line += 2) {
      const int row = row_of(thread, line);
      int at[3];
      CONVSCOPE_UNROLLED for (int i = 0; i < 3; ++i) {
        at[i] = tile.at[i] + a.team_at[team][i] + row / 8 * a.line_at[i];
      }
      at[2] += row % 8 * kPixels;
      const int pixels = size[2] - at[2];
      if (at[0] >= size[0] || at[1] >= size[1] || pixels <= 0) continue;
      T* const to = channel + at[0] * a.pitches[0] + at[1] * a.pitches[1] + at[2] * a.pitches[2];
      if (a.box.channels_last() && kChannels == 16 && !a.aligned) {
        store_pixels<false>(to, a.pitches[2], line, end - first, pixels);
      } else if (a.box.channels_last()) {
        store_pixels<true>(to, a.pitches[2], line, end - first, pixels);
      } else if (a.aligned) {
        store_channels<true>(to, a.channel_stride, line, end - first, pixels);
      } else {
        store_channels<false>(to, a.channel_stride, line, end - first, pixels);
      }
    }
  }

 private:
  template <bool kAligned>
  CONVSCOPE_INLINE void store_pixels(T* to, Offset pitch, int line, int channels,
                                     int pixels) const {
    CONVSCOPE_UNROLLED for (int p = 0; p < kPixels; ++p, to += pitch) {
      CONVSCOPE_UNROLLED for (int channel = 0; channel + 16 <= kChannels; channel += 16) {
        const Sum* const sums = of[p] + channel / 2 + line;
        const Run<T, 4> run = rounded<4>({sums[0], sums[1], sums[4], sums[5]});
        if (kAligned && channel < channels && p < pixels) store_run(to + channel, run);
        CONVSCOPE_UNROLLED for (int i = channel; i < channel + 4; ++i) {
          if (!kAligned && i < channels && p < pixels) to[i] = run.items[i % 4];
        }
      }
    }
  }

  template <bool kAligned>
  CONVSCOPE_INLINE void store_channels(T* to, Offset stride, int line, int channels,
                                       int pixels) const {
    CONVSCOPE_UNROLLED for (int k = 0; k < kEach / 2; to += stride * (k++ % 2 ? 7 : 1)) {
      const int i = k / 2 * 4 + line + k % 2;
      const bool exists = column_of(0, i) < channels;
      Run<Sum, kPixels> sums;
      CONVSCOPE_UNROLLED for (int p = 0; p < kPixels; ++p) sums.items[p] = of[p][i];
      const Run<T, kPixels> run = rounded(sums);
      if (kAligned && exists) store_run(to, run);
      CONVSCOPE_UNROLLED for (int p = 0; p < kPixels; ++p) {
        if (!kAligned && exists && p < pixels) to[p] = run.items[p];
      }
    }
  }

  template <int N>
  CONVSCOPE_INLINE static Run<T, N> rounded(const Run<Sum, N>& sums) {
    AsWords<T, N> both{};
#if defined(CONVSCOPE_FLOAT16) || defined(CONVSCOPE_BFLOAT16)
    CONVSCOPE_UNROLLED for (int i = 0; i < N; i += 2) {
      asm("cvt.rn." CONVSCOPE_HALF "x2.f32 %0, %2, %1;"
          : "=r"(both.words.items[i / 2])
          : "f"(sums.items[i]), "f"(sums.items[(i + 1) % N]));
    }
#else
    CONVSCOPE_UNROLLED for (int i = 0; i < N; ++i) both.run.items[i] = T(sums.items[i]);
#endif
    return both.run;
  }
};

#ifdef convscope_tiled_pack_filter
CONVSCOPE_PHASED_KERNEL(convscope_tiled_pack_filter, Packing, 1)
#endif

#ifdef convscope_tiled

constexpr int kChannels = CONVSCOPE_CHANNELS, kPixels = CONVSCOPE_PRODUCTS;
constexpr bool kGaps = CONVSCOPE_GAPS;
using OwnSums = Sums<Element, float, kChannels, kPixels>;

// What this lane names to load_matrices(), for its warp's sixteen rows of a product at offset 0.
CONVSCOPE_INLINE unsigned rows_in(const Tiling& a, int box) {
  const int lane = threadIdx.x % kWarp, line = threadIdx.x % kTeam / kWarp * 2 + lane / 8 % 2;
  return address_of(box + lane / 16 * a.box.bundle_pitch + line * a.line_offset + lane % 8);
}

// Halves can be transposed on their way to a wgmma, so for each operand in shared memory it asks.
#ifdef CONVSCOPE_FLOAT32
#define CONVSCOPE_AS_IT_LIES ""
#else
#define CONVSCOPE_AS_IT_LIES ", 0"
#endif

#if CONVSCOPE_WINDOW > 1

// With few channels, reading a product's rows takes longer than multiplying them. But tap t of
// product p has the same rows as tap t + 1 of product p - 1, so a window of taps needs few distinct
// ones. They go through registers, in two halves: one is loaded while the other is multiplied.
CONVSCOPE_INLINE void add_terms(const Tiling& a, OwnSums& sums, int box, int slice) {
  constexpr int kWindow = CONVSCOPE_WINDOW, kDistinct = kPixels + kWindow - 1;
  constexpr int kHalf = (kDistinct + 1) / 2;
  const Operand weights(slice, kChannels, 8);
  unsigned pixels = rows_in(a, box), rows[kDistinct][4];
  settle(pixels);
  pin(sums.of);
  int term = 0;
  CONVSCOPE_ROLLED
  do {
    CONVSCOPE_UNROLLED for (int begin = 0; begin < kDistinct; begin += kHalf) {
      await_products<1>();
      CONVSCOPE_UNROLLED for (int k = 0; k < kHalf; ++k) {
        const int i = begin + k;
        if (i == kDistinct) continue;
        const int p = least(i, kPixels - 1);
        load_matrices<false>(rows[i],
                             pixels + a.offsets[(term + i - p) * kPixels + p] * kWidestAccess);
      }
      begin_products();
      CONVSCOPE_UNROLLED for (int k = 0; k < kHalf * kWindow; ++k) {
        const int i = begin + k / kWindow, tap = k % kWindow, p = i - tap;
        if (p < 0 || p >= kPixels) continue;
        asm volatile(CONVSCOPE_WGMMA CONVSCOPE_WGMMA_SUMS ", 1, 1, 1" CONVSCOPE_AS_IT_LIES ";"
                     : CONVSCOPE_WGMMA_OPERANDS(sums.of[p])
                     : "r"(rows[i][0]), "r"(rows[i][1]), "r"(rows[i][2]), "r"(rows[i][3]),
                       "l"(weights.at((term + tap) * 2 * kChannels)));
      }
      end_products();
    }
  } while ((term += kWindow) < a.cuts.terms);
  await_products<0>();
  pin(sums.of);
}

#elif defined(CONVSCOPE_WGMMA_SHAPE)

CONVSCOPE_INLINE void add_terms(const Tiling& a, OwnSums& sums, int box, int slice) {
  const Operand pixels(box, a.box.bundle_pitch, a.line_offset), weights(slice, kChannels, 8);
  pin(sums.of);
  int term = 0;
  CONVSCOPE_ROLLED
  do {
    CONVSCOPE_UNROLLED for (int p = 0; p < kPixels; ++p) {
      const int offset = a.offsets[term * kPixels + p];
      if (kGaps && offset == kSkipped) continue;
      if (kGaps || p == 0) begin_products();  // no batch may span a branch
      asm volatile(CONVSCOPE_WGMMA CONVSCOPE_WGMMA_SUMS
                   ", 1, 1, 1" CONVSCOPE_AS_IT_LIES CONVSCOPE_AS_IT_LIES ";"
                   : CONVSCOPE_WGMMA_OPERANDS(sums.of[p])
                   : "l"(pixels.at(offset)), "l"(weights.at(term * 2 * kChannels)));
      if (kGaps || p == kPixels - 1) end_products();
    }
  } while (++term < a.cuts.terms);
  await_products<0>();
  pin(sums.of);
}

#else

CONVSCOPE_INLINE void add_terms(const Tiling& a, OwnSums& sums, int box, int slice) {
  const int lane = threadIdx.x % kWarp;
  const unsigned pixels = rows_in(a, box);
  // With only eight channels, the last two matrices repeat the first two.
  unsigned weights =
      address_of(slice + lane / 8 % 2 * kChannels + lane % 8 + (kChannels > 8 ? lane / 16 * 8 : 0));
  CONVSCOPE_ROLLED for (int term = 0; term < a.cuts.terms; ++term) {
    unsigned columns[(kChannels + 8) / 16][4], rows[4];
    CONVSCOPE_UNROLLED for (int j = 0; j < kChannels; j += 16) {
      load_matrices<false>(columns[j / 16], weights + j * kWidestAccess);
    }
    CONVSCOPE_UNROLLED for (int p = 0; p < kPixels; ++p) {
      const int offset = a.offsets[term * kPixels + p];
      if (kGaps && offset == kSkipped) continue;
      load_matrices<false>(rows, pixels + offset * kWidestAccess);
      CONVSCOPE_UNROLLED for (int j = 0; j < kChannels / 8; ++j) {
        multiply_add(sums.of[p] + 4 * j, rows, columns[j / 2][j % 2 * 2],
                     columns[j / 2][j % 2 * 2 + 1]);
      }
    }
    weights += 2 * kChannels * kWidestAccess;
  }
}

#endif

CONVSCOPE_RING_KERNEL(convscope_tiled, Tiling) {
  const auto load = [&](Loader loader) {
    for (int job = blockIdx.x; job < a.jobs; job += gridDim.x) {
      unsigned rest = job;
      const int channel_tile = take(rest, a.channel_tiles);
      const Tile tile = a.cuts.tile_of(rest);
      for (int step = 0; step < a.cuts.slices.value; ++step) {
        loader.fill_stage(a.loads, a.stages, [&](const Ring& ring, int number) {
          const Corner corner = a.cuts.corner_of(a.box, tile, step);
          Load<Element, CONVSCOPE_PARCELS> load;
          load.fetch(a.box, corner, number, threadIdx.x % kWarp);
          ring.await_empty();
          if (!a.resident || job == blockIdx.x) {
            ring.copy(a.slice_place(ring.stage, step),
                      a.slice_of<Element>(tile, channel_tile, step), a.slice_vectors, number,
                      a.loads);
          }
          load.put(a.box, corner, threadIdx.x % kWarp, shared + a.box_place(ring.stage));
          ring.deliver();
        });
      }
    }
  };
  const auto multiply = [&](int warp) {
    const int team = warp / kTeamWarps;
    Ring ring;
    for (int job = blockIdx.x; job < a.jobs; job += gridDim.x) {
      OwnSums sums;
      ring.await_full();
      sums.start(shared + a.slice_place(ring.stage, 0) + a.cuts.terms * 2 * kChannels, threadIdx.x);
      for (int step = 0;; ring.await_full()) {
        add_terms(a, sums, a.box_place(ring.stage) + a.team_offset[team],
                  a.slice_place(ring.stage, step));
        ring.release();
        ring.advance(a.stages);
        if (++step == a.cuts.slices.value) break;
      }
      unsigned rest = job;
      const int channel_tile = take(rest, a.channel_tiles);
      sums.store(a, a.cuts.tile_of(rest), channel_tile * kChannels, a.targets, team, threadIdx.x);
    }
  };
  Ring::open(a.loads);
  take_part(load, multiply);
}

#endif

}  // namespace convscope::tiled
