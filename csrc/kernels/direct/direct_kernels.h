// The direct route's kernels. Each thread keeps a tile of sums in registers.
//
// With few channels a convolution does little arithmetic for each value, so the aim is to load each
// value once. A thread holds a tile of results and a band of the filter's taps, reads a stretch of
// one source row, and adds each value into every sum that it has a part in. Bands let a long filter
// pass through the registers in pieces. backward_filter walks the same products with the roles
// swapped: the band is the sums, and the tile is loaded. Its blocks leave partial sums, which a
// second kernel adds in a fixed order, since atomics would make the result vary from run to run.
//
// Registers cannot be indexed at run time, so all this works only if every index is a constant.
// NVRTC is given the plan as a constant, and unrolls every loop over a tile or a band. The host
// compiler makes a slow float64 version that reads the plan as it goes.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/direct/sliding_kernels.h"
#endif

namespace convscope::direct {

// Calls visit(slot in the tile, slot in the band, source value) for every product of the two.
template <class Visit>
CONVSCOPE_INLINE void each_product(const TileCuts& p, const Element* source, const Tile& tile,
                                   const Band& band, Visit visit) {
  const int layer = p.layers.source_of(tile.layer, band.layer);
  if (unsigned(layer) >= unsigned(p.layers.source)) return;
  const Strides s = p.source_strides();
  const int top = p.rows.origin(tile.row, band.row);
  const int left = p.columns.origin(tile.column, band.column);
  const int channel = tile.channel * p.width / p.targets * p.sources + band.source;
  const Element* const corner = source + (tile.sample * s.sample + channel * s.channel +
                                          layer * s.layer + top * s.row + left * s.column);
  const int first = p.first_column(), wide = p.source_width();

  CONVSCOPE_UNROLLED for (int row = p.rows.first(); row <= p.rows.last(); ++row) {
    Number stretch[kLargestStretch];
    CONVSCOPE_UNROLLED for (int at = first; at <= p.columns.last(); at += p.source_run) {
      const bool inside = (unsigned(top + row) < unsigned(p.rows.source)) &
                          (unsigned(left + at) < unsigned(p.columns.source));
      read(corner + (row * s.row + at * s.column), p.source_run * wide, inside,
           stretch + (at - first) * wide);
    }
    CONVSCOPE_UNROLLED for (int tap_row = 0; tap_row < p.rows.band; ++tap_row) {
      const int target_row = p.rows.target_of(row, tap_row);
      if (target_row < 0 || target_row >= p.rows.tile) continue;
      each_row_product(p, stretch, target_row, tap_row, band, visit);
    }
  }
}

// Adds up the values of a block's threads that share a lane, always in the same order. Returns true
// in the thread that is left with the totals. On the host, threads come one after another.
CONVSCOPE_INLINE bool add_up(Number* values, int count, int lanes, int thread, Number* shared) {
#ifdef __CUDACC_RTC__
  CONVSCOPE_UNROLLED for (int distance = lanes; distance < kWarp; distance *= 2) {
    CONVSCOPE_UNROLLED for (int i = 0; i < count; ++i) {
      values[i] += __shfl_xor_sync(~0u, values[i], distance);
    }
  }
  const int team = kWarp;
#else
  const int team = lanes;
#endif
  const int turns = kThreads / team;
  CONVSCOPE_ROLLED for (int turn = 0; turn < turns; ++turn) {
    if (thread / team == turn && thread % team < lanes) {
      Number* const mine = shared + thread % lanes;
      CONVSCOPE_UNROLLED for (int i = 0; i < count; ++i) {
        mine[i * lanes] = values[i] += turn ? mine[i * lanes] : 0;
      }
    }
#ifdef __CUDACC_RTC__
    __syncthreads();
#endif
  }
  return thread / team == turns - 1 && thread % team < lanes;
}

CONVSCOPE_INLINE void pack_filter(const TileCuts& p, unsigned at, const Element* filter,
                                  Number* packed) {
  if (at < unsigned(p.weights())) packed[at] = filter[p.unpacked(at)];
}

// Rows that start anywhere cannot be stored in runs, and single values a tile apart would each
// cost a memory transaction. So the tiles of a warp that keeps to one row change hands first.
CONVSCOPE_INLINE void store_by_warp(const TileCuts& p, const Tile& tile, int lane,
                                    const Number* sums, Element* stage, Element* target) {
  const int length = p.columns.tile, run = elements::least(length & -length, 8);
  CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
    CONVSCOPE_UNROLLED for (int i = 0; i < length; i += run) {
      write(stage + (c * kWarp + lane) * length + i, run, sums + i * p.width + c, p.width);
    }
  }
  const Strides s = p.target_strides();
  const int first = (tile.column - lane) * length;
  const int count = elements::least(p.columns.target - first, kWarp * length);
  Element* const row = target + (tile.sample * s.sample + tile.channel * (p.width * s.channel) +
                                 tile.layer * s.layer + tile.row * s.row + first);
  const auto store = [&](int turn) {
    CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
      // The warp starts early, so that each of its stores fills whole sectors.
      const auto address = reinterpret_cast<unsigned long long>(row + c * s.channel);
      const int start = turn - int(address / sizeof(Element) % kWarp), left = count - start;
      Element* const to = row + c * s.channel + start;
      const Element* const from = stage + (c * kWarp * length + start);
      CONVSCOPE_UNROLLED for (int at = 0; at <= length * kWarp; at += kWarp) {
        if ((at || start >= 0) && at < left) to[at] = from[at];
      }
    }
  };
#ifdef __CUDACC_RTC__
  __syncwarp();
  store(lane);
#else
  for (int turn = 0; lane == kWarp - 1 && turn < kWarp; ++turn) store(turn);
#endif
}

// Forward and backward_data: a thread for each tile of the result, or of a strip's first row.
template <bool kSliding>
CONVSCOPE_INLINE void convolve(const TileCuts& p, unsigned block, int thread, int batch,
                               const Element* source, const void* filter, const Element* bias,
                               Element* target, Element* stage) {
  const int lane = unsigned(thread) % kWarp, warp = unsigned(thread) / kWarp;
  Tile tile;
  tile.strip = take(block, p.strips());
  unsigned index = block * kThreads + thread;
  if (p.channels_last) tile.channel = take(index, p.channel_tiles());
  tile.column = take(index, p.columns.tiles());
  tile.row = take(index, p.row_tiles());
  tile.layer = take(index, p.layers.target);
  if (!p.channels_last) tile.channel = take(index, p.channel_tiles());
  tile.sample = index;
  if (tile.sample >= batch) return;
  if constexpr (kSliding) return convolve_strip(p, tile, source, filter, bias, target);

  Number sums[kLargestTile];
  CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
    const Number start = bias ? Number(bias[tile.channel * p.width + c]) : 0;
    CONVSCOPE_UNROLLED for (int slot = c; slot < p.tile_size(); slot += p.width) sums[slot] = start;
  }
  CONVSCOPE_ROLLED for (int next = 0; next < p.all_bands(); ++next) {
    const Band band(p, next);
    Number weights[kLargestBand];
    read_band(p, filter, tile, band, weights);
    each_product(p, source, tile, band,
                 [&](int sum, int weight, Number value) { sums[sum] += value * weights[weight]; });
  }
  if (p.staged && tile.column >= lane && tile.column - lane + kWarp <= p.columns.tiles()) {
    return store_by_warp(p, tile, lane, sums, stage + warp * p.warp_stage(), target);
  }
  write_tile(p, tile, sums, target);
}

// backward_filter: a block sums one band over one of `parts` shares of the tiles.
template <bool kSliding>
CONVSCOPE_INLINE void correlate(const TileCuts& p, unsigned block, int thread, int batch, int parts,
                                const Element* source, const Element* target, Number* partial,
                                Number* shared) {
  const int which = take(block, p.all_bands());
  const Band band(p, which);
  Tile tile;
  tile.channel = take(block, p.channel_tiles() / p.lanes) * p.lanes + thread % p.lanes;
  const unsigned workers = kThreads / p.lanes, tiles = batch * p.tiles_in_sample();

  Number sums[kLargestBand + kWidestTile] = {};
  const unsigned turns = (tiles + workers - 1) / workers * p.strips();
  CONVSCOPE_ROLLED for (unsigned next = block; next < turns; next += parts) {
    unsigned index = next;
    tile.strip = take(index, p.strips());
    index = index * workers + thread / p.lanes;
    const bool real = index < tiles;
    tile.column = take(index, p.columns.tiles());
    tile.row = take(index, p.row_tiles());
    tile.layer = take(index, p.layers.target);
    tile.sample = index;
    if constexpr (kSliding) correlate_strip(p, tile, real, source, target, sums);
    if (kSliding || !real) continue;
    Number gradients[kLargestTile];
    each_run(p, tile, [&](Offset at, int count, bool exists, int slot, int step) {
      read(target + at, count, exists, gradients + slot, step);
    });
    each_product(p, source, tile, band, [&](int slot, int sum, Number value) {
      // Past the target's edge the gradient reads as zero, and zero times a NaN is NaN.
      const int cell = slot / p.width;
      if (p.rows.has_target(tile.row, cell / p.columns.tile) &&
          p.columns.has_target(tile.column, cell % p.columns.tile)) {
        sums[sum] += value * gradients[slot];
      }
    });
    add_for_bias(p, gradients, sums);
  }
  if (!add_up(sums, p.band_size() + p.sums_bias * p.width, p.lanes, thread, shared)) return;
  Number* const share = partial + Offset(block) * p.sums();
  CONVSCOPE_UNROLLED for (int c = 0; c < p.sums_bias * p.width; ++c) {
    if (!which) share[p.weights() + tile.channel * p.width + c] = sums[p.band_size() + c];
  }
  each_tap(p, tile.channel, band, [&](Offset at, bool exists, int slot) {
    CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
      if (exists) share[at + c] = sums[slot + c];
    }
  });
}

CONVSCOPE_INLINE void finish(const TileCuts& p, unsigned block, int thread, int parts,
                             const Number* partial, Element* filter, Element* bias,
                             Number* shared) {
  const int at = block * kFinishLanes + thread % kFinishLanes;
  Number sum = 0;
  for (int part = thread / kFinishLanes; at < p.sums() && part < parts;
       part += kThreads / kFinishLanes) {
    sum += partial[Offset(part) * p.sums() + at];
  }
  if (!add_up(&sum, 1, kFinishLanes, thread, shared) || at >= p.sums()) return;
  if (at < p.weights()) filter[p.unpacked(at)] = sum;
  if (at >= p.weights() && bias) bias[at - p.weights()] = sum;
}

#ifdef __CUDACC_RTC__

#define CONVSCOPE_KERNEL extern "C" __global__ __launch_bounds__(kThreads, CONVSCOPE_BLOCKS) void

#ifdef CONVSCOPE_BACKWARD_FILTER

CONVSCOPE_KERNEL convscope_direct_correlate(Lengths lengths, int batch, int parts,
                                            const Element* __restrict__ source,
                                            const Element* __restrict__ target, Number* partial) {
  constexpr TileCuts p = CONVSCOPE_PLAN;
  __shared__ Number shared[(p.band_size() + p.width) * p.lanes];
  correlate<p.sliding>(with_lengths(p, lengths, CONVSCOPE_FREE_AXES), blockIdx.x, threadIdx.x,
                       batch, parts, source, target, partial, shared);
}

CONVSCOPE_KERNEL convscope_direct_reduce(int parts, const Number* __restrict__ partial,
                                         Element* filter, Element* bias) {
  constexpr TileCuts p = CONVSCOPE_PLAN;
  __shared__ Number shared[kFinishLanes];
  finish(p, blockIdx.x, threadIdx.x, parts, partial, filter, bias, shared);
}

#else

CONVSCOPE_KERNEL convscope_direct_pack_filter(const Element* filter, Number* packed) {
  constexpr TileCuts p = CONVSCOPE_PLAN;
  pack_filter(p, blockIdx.x * kThreads + threadIdx.x, filter, packed);
}

CONVSCOPE_KERNEL convscope_direct_convolve(Lengths lengths, int batch,
                                           const Element* __restrict__ source,
                                           const void* __restrict__ filter,
                                           const Element* __restrict__ bias,
                                           Element* __restrict__ target) {
  constexpr TileCuts p = CONVSCOPE_PLAN;
  alignas(elements::kWidestAccess)
      __shared__ Element stage[p.staged ? kThreads / kWarp * p.warp_stage() : 1];
  convolve<p.sliding>(with_lengths(p, lengths, CONVSCOPE_FREE_AXES), blockIdx.x, threadIdx.x, batch,
                      source, filter, bias, target, stage);
}

#endif
#endif

}  // namespace convscope::direct
