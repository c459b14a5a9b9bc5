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
#include "kernels/common/element_kernels.h"
#endif

namespace convscope::direct {

using elements::Element, elements::Number, elements::Offset, elements::Run, elements::half_of,
    elements::take;

constexpr int kThreads = 128, kWarp = 32;
// What one thread holds: values for a tile, for a band of taps, and for a stretch of one row.
constexpr int kLargestTile = 128, kLargestBand = 128, kLargestStretch = 160;
constexpr int kNowhere = -(1 << 30);
constexpr int kFinishLanes = 8;  // 32 bytes of each part

CONVSCOPE_INLINE constexpr int floor_div(int a, int b) { return (a < 0 ? a - b + 1 : a) / b; }
CONVSCOPE_INLINE constexpr int ceil_div(int a, int b) { return -floor_div(-a, b); }

// The target is the tensor that is cut into tiles, and the source is the one that the filter moves
// over. They are the output and the input, except in backward_data, which runs `upward`.
struct BandedAxis {
  int source, target, taps;  // lengths
  int stride, padding, dilation, upward;
  // Upward, a tile and the reach of a band are whole strides, so every tile has the same phases.
  int tile, band;

  CONVSCOPE_INLINE constexpr int tiles() const { return ceil_div(target, tile); }
  CONVSCOPE_INLINE constexpr int bands() const { return ceil_div(taps, band); }
  CONVSCOPE_INLINE constexpr bool has_tap(int in_band, int tap) const {
    return tap < taps - (bands() - 1) * band || in_band < bands() - 1;
  }
  CONVSCOPE_INLINE constexpr bool has_target(int in_tile, int at) const {
    return at < target - (tiles() - 1) * tile || in_tile < tiles() - 1;
  }

  CONVSCOPE_INLINE constexpr int to_input(int at, int tap) const {
    return at * stride + tap * dilation - padding;
  }
  CONVSCOPE_INLINE constexpr int to_output(int at, int tap) const {
    const int reach = at + padding - tap * dilation;
    return reach % stride ? kNowhere : reach / stride;
  }
  CONVSCOPE_INLINE constexpr int source_of(int at, int tap) const {
    return upward ? to_output(at, tap) : to_input(at, tap);
  }
  CONVSCOPE_INLINE constexpr int target_of(int at, int tap) const {
    return upward ? to_input(at, tap) : to_output(at, tap);
  }

  // A tile and a band read the source from origin + first to origin + last.
  CONVSCOPE_INLINE constexpr int origin(int in_tile, int in_band) const {
    return upward ? in_tile * (tile / stride) - in_band * (band * dilation / stride)
                  : in_tile * tile * stride + in_band * band * dilation;
  }
  CONVSCOPE_INLINE constexpr int first() const {
    return upward ? ceil_div(padding - (band - 1) * dilation, stride) : -padding;
  }
  CONVSCOPE_INLINE constexpr int last() const {
    return upward ? floor_div(tile - 1 + padding, stride) : to_input(tile - 1, band - 1);
  }
};

struct Strides {
  Offset sample, channel, layer, row, column;
};

struct TileCuts {
  BandedAxis layers, rows, columns;  // a tile and a band are one layer deep
  int groups, sources, targets;      // the last two are the channels of one group
  int channels_last;
  int width;                   // adjacent target channels in a tile
  int source_run, target_run;  // adjacent columns in one access
  int staged;                  // a warp's tiles are stored together, through shared memory
  int lanes;                   // in backward_filter, the tiles side by side in one block

  CONVSCOPE_INLINE constexpr bool depthwise() const { return sources == 1 && targets == 1; }
  // Then the filter is already in the order of packed_at.
  CONVSCOPE_INLINE constexpr bool in_place() const { return depthwise() && !channels_last; }
  CONVSCOPE_INLINE constexpr int source_width() const { return depthwise() ? width : 1; }
  CONVSCOPE_INLINE constexpr int channel_run() const { return width & -width; }
  CONVSCOPE_INLINE constexpr int channels() const { return groups * targets; }
  CONVSCOPE_INLINE constexpr int channel_tiles() const { return channels() / width; }
  CONVSCOPE_INLINE constexpr int taps() const { return layers.taps * rows.taps * columns.taps; }
  CONVSCOPE_INLINE constexpr int weights() const { return channels() * sources * taps(); }
  CONVSCOPE_INLINE constexpr int band_size() const { return rows.band * columns.band * width; }
  CONVSCOPE_INLINE constexpr int tile_size() const { return rows.tile * columns.tile * width; }
  CONVSCOPE_INLINE constexpr int warp_stage() const { return kWarp * columns.tile * width; }
  CONVSCOPE_INLINE constexpr Offset tiles_in_sample() const {
    return Offset(layers.target) * rows.tiles() * columns.tiles();
  }
  CONVSCOPE_INLINE constexpr int all_bands() const {
    return sources * layers.taps * rows.bands() * columns.bands();
  }
  CONVSCOPE_INLINE constexpr int first_column() const {
    return floor_div(columns.first(), source_run) * source_run;
  }

  CONVSCOPE_INLINE constexpr Strides strides(Offset c, Offset d, Offset h, Offset w) const {
    return channels_last ? Strides{c * d * h * w, 1, h * w * c, w * c, c}
                         : Strides{c * d * h * w, d * h * w, h * w, w, 1};
  }
  CONVSCOPE_INLINE constexpr Strides source_strides() const {
    return strides(groups * sources, layers.source, rows.source, columns.source);
  }
  CONVSCOPE_INLINE constexpr Strides target_strides() const {
    return strides(channels(), layers.target, rows.target, columns.target);
  }

  // The packed filter has a tile's channels side by side, and neighbouring threads' too.
  CONVSCOPE_INLINE constexpr int packed_at(int channel_tile, int source, int tap) const {
    return width * (channels_last ? (source * taps() + tap) * channel_tiles() + channel_tile
                                  : (channel_tile * sources + source) * taps() + tap);
  }
  // From there to its place in PyTorch's filter.
  CONVSCOPE_INLINE constexpr int unpacked(int at) const {
    const int cell = at / width, each = sources * taps();
    const int channel = (channels_last ? cell % channel_tiles() : cell / each) * width + at % width;
    const int rest = channels_last ? cell / channel_tiles() : cell % each;
    const int source = rest / taps(), tap = rest % taps();
    const int filter = rows.upward ? channel / targets * sources + source : channel;
    const int input = rows.upward ? channel % targets : source;
    const int inputs = rows.upward ? targets : sources;
    return channels_last ? (filter * taps() + tap) * inputs + input
                         : (filter * inputs + input) * taps() + tap;
  }
};

// What a kernel for any size is told at its launch, and the others know.
struct Lengths {
  int source[3], target[3];
};

CONVSCOPE_INLINE TileCuts with_lengths(TileCuts p, const Lengths& lengths, int rank) {
  const auto set = [&](BandedAxis& axis, int i) {
    axis.source = lengths.source[i];
    axis.target = lengths.target[i];
  };
  if (rank > 2) set(p.layers, 0);
  if (rank > 1) set(p.rows, 1);
  if (rank > 0) set(p.columns, 2);
  return p;
}

// These move `count` adjacent values, a power of two up to N, in as few accesses as they can.
template <int N = 8, class T>
CONVSCOPE_INLINE void read(const T* from, int count, bool present, Number* to, int step = 1) {
  if constexpr (N > 1) {
    if (count < N) return read<N / 2>(from, count, present, to, step);
  }
  if constexpr (sizeof(T) == 2 && N > 1) {  // as words, which saves an instruction a value
    Run<unsigned, N / 2> run = {};
    if (present) run = *reinterpret_cast<const decltype(run)*>(from);
    CONVSCOPE_UNROLLED for (int i = 0; i < N; ++i) to[i * step] = half_of(run.items[i / 2], i % 2);
  } else {
    Run<T, N> run = {};
    if (present) run = *reinterpret_cast<const decltype(run)*>(from);
    CONVSCOPE_UNROLLED for (int i = 0; i < N; ++i) to[i * step] = run.items[i];
  }
}

template <int N = 8>
CONVSCOPE_INLINE void write(Element* to, int count, const Number* from, int step) {
  if constexpr (N > 1) {
    if (count < N) return write<N / 2>(to, count, from, step);
  }
  Run<Element, N> run;
  CONVSCOPE_UNROLLED for (int i = 0; i < N; ++i) run.items[i] = from[i * step];
  *reinterpret_cast<Run<Element, N>*>(to) = run;
}

struct Tile {
  int sample, channel, layer, row, column;  // counted in tiles
};

struct Band {
  CONVSCOPE_INLINE Band(const TileCuts& p, unsigned index)
      : column(take(index, p.columns.bands())),
        row(take(index, p.rows.bands())),
        layer(take(index, p.layers.taps)),
        source(take(index, p.sources)) {}

  int column, row, layer, source;
};

// Calls visit(offset in the target, count, whether it exists, slot in the tile, step in the tile).
template <class Visit>
CONVSCOPE_INLINE void each_run(const TileCuts& p, const Tile& tile, Visit visit) {
  const Strides s = p.target_strides();
  const Offset corner = tile.sample * s.sample + tile.channel * (p.width * s.channel) +
                        tile.layer * s.layer + tile.row * (p.rows.tile * s.row) +
                        tile.column * (p.columns.tile * s.column);
  const int together = s.channel == 1 ? p.channel_run() : 1;
  CONVSCOPE_UNROLLED for (int row = 0; row < p.rows.tile; ++row) {
    CONVSCOPE_UNROLLED for (int column = 0; column < p.columns.tile; column += p.target_run) {
      CONVSCOPE_UNROLLED for (int c = 0; c < p.width; c += together) {
        visit(corner + (c * s.channel + row * s.row + column * s.column), together * p.target_run,
              p.rows.has_target(tile.row, row) && p.columns.has_target(tile.column, column),
              (row * p.columns.tile + column) * p.width + c, together > 1 ? 1 : p.width);
      }
    }
  }
}

// Calls visit(offset in the packed filter, whether the tap exists, slot in the band).
template <class Visit>
CONVSCOPE_INLINE void each_tap(const TileCuts& p, int channel_tile, const Band& band, Visit visit) {
  const int first = (band.layer * p.rows.taps + band.row * p.rows.band) * p.columns.taps +
                    band.column * p.columns.band;
  const Offset corner = p.packed_at(channel_tile, band.source, first);
  CONVSCOPE_UNROLLED for (int row = 0; row < p.rows.band; ++row) {
    CONVSCOPE_UNROLLED for (int column = 0; column < p.columns.band; ++column) {
      visit(corner + p.packed_at(0, 0, row * p.columns.taps + column),
            p.rows.has_tap(band.row, row) && p.columns.has_tap(band.column, column),
            (row * p.columns.band + column) * p.width);
    }
  }
}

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
      CONVSCOPE_UNROLLED for (int tap = 0; tap < p.columns.band; ++tap) {
        // Multiplying by zero instead would carry a NaN further than the filter reaches.
        if (!p.rows.has_tap(band.row, tap_row) || !p.columns.has_tap(band.column, tap)) continue;
        CONVSCOPE_UNROLLED for (int column = 0; column < p.columns.tile; ++column) {
          const int at = p.columns.source_of(column, tap);
          if (at == kNowhere) continue;
          CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
            visit((target_row * p.columns.tile + column) * p.width + c,
                  (tap_row * p.columns.band + tap) * p.width + c,
                  stretch[(at - first) * wide + c % wide]);
          }
        }
      }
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

// Forward and backward_data: a thread for each tile of the result.
CONVSCOPE_INLINE void convolve(const TileCuts& p, unsigned index, int batch, const Element* source,
                               const void* filter, const Element* bias, Element* target,
                               Element* stage) {
  const int lane = index % kWarp, warp = index % kThreads / kWarp;
  Tile tile;
  if (p.channels_last) tile.channel = take(index, p.channel_tiles());
  tile.column = take(index, p.columns.tiles());
  tile.row = take(index, p.rows.tiles());
  tile.layer = take(index, p.layers.target);
  if (!p.channels_last) tile.channel = take(index, p.channel_tiles());
  tile.sample = index;
  if (tile.sample >= batch) return;

  Number sums[kLargestTile];
  CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
    const Number start = bias ? Number(bias[tile.channel * p.width + c]) : 0;
    CONVSCOPE_UNROLLED for (int slot = c; slot < p.tile_size(); slot += p.width) sums[slot] = start;
  }
  CONVSCOPE_ROLLED for (int next = 0; next < p.all_bands(); ++next) {
    const Band band(p, next);
    Number weights[kLargestBand];
    each_tap(p, tile.channel, band, [&](Offset at, bool exists, int slot) {
      if (p.in_place())
        return read(static_cast<const Element*>(filter) + at, 1, exists, weights + slot);
      CONVSCOPE_UNROLLED for (int c = 0; c < p.width; c += p.channel_run()) {
        read(static_cast<const Number*>(filter) + at + c, p.channel_run(), exists,
             weights + slot + c);
      }
    });
    each_product(p, source, tile, band,
                 [&](int sum, int weight, Number value) { sums[sum] += value * weights[weight]; });
  }
  if (p.staged && tile.column >= lane && tile.column - lane + kWarp <= p.columns.tiles()) {
    return store_by_warp(p, tile, lane, sums, stage + warp * p.warp_stage(), target);
  }
  each_run(p, tile, [&](Offset at, int count, bool exists, int slot, int step) {
    if (exists) write(target + at, count, sums + slot, step);
  });
}

// backward_filter: a block sums one band over one of `parts` shares of the tiles.
CONVSCOPE_INLINE void correlate(const TileCuts& p, unsigned block, int thread, int batch, int parts,
                                const Element* source, const Element* target, Number* partial,
                                Number* shared) {
  const Band band(p, take(block, p.all_bands()));
  Tile tile;
  tile.channel = take(block, p.channel_tiles() / p.lanes) * p.lanes + thread % p.lanes;
  const unsigned workers = kThreads / p.lanes, tiles = batch * p.tiles_in_sample();

  Number sums[kLargestBand] = {};
  CONVSCOPE_ROLLED
  for (unsigned next = block * workers + thread / p.lanes; next < tiles; next += parts * workers) {
    unsigned index = next;
    tile.column = take(index, p.columns.tiles());
    tile.row = take(index, p.rows.tiles());
    tile.layer = take(index, p.layers.target);
    tile.sample = index;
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
  }
  if (!add_up(sums, p.band_size(), p.lanes, thread, shared)) return;
  Number* const share = partial + Offset(block) * p.weights();
  each_tap(p, tile.channel, band, [&](Offset at, bool exists, int slot) {
    CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
      if (exists) share[at + c] = sums[slot + c];
    }
  });
}

CONVSCOPE_INLINE void finish(const TileCuts& p, unsigned block, int thread, int parts,
                             const Number* partial, Element* filter, Number* shared) {
  const int at = block * kFinishLanes + thread % kFinishLanes;
  Number sum = 0;
  for (int part = thread / kFinishLanes; at < p.weights() && part < parts;
       part += kThreads / kFinishLanes) {
    sum += partial[Offset(part) * p.weights() + at];
  }
  if (add_up(&sum, 1, kFinishLanes, thread, shared) && at < p.weights()) {
    filter[p.unpacked(at)] = sum;
  }
}

#ifdef __CUDACC_RTC__

#define CONVSCOPE_KERNEL extern "C" __global__ __launch_bounds__(kThreads, CONVSCOPE_BLOCKS) void

#ifdef CONVSCOPE_BACKWARD_FILTER

CONVSCOPE_KERNEL convscope_direct_correlate(Lengths lengths, int batch, int parts,
                                            const Element* __restrict__ source,
                                            const Element* __restrict__ target, Number* partial) {
  constexpr TileCuts p = CONVSCOPE_PLAN;
  __shared__ Number shared[p.band_size() * p.lanes];
  correlate(with_lengths(p, lengths, CONVSCOPE_FREE_AXES), blockIdx.x, threadIdx.x, batch, parts,
            source, target, partial, shared);
}

CONVSCOPE_KERNEL convscope_direct_reduce(int parts, const Number* __restrict__ partial,
                                         Element* filter) {
  constexpr TileCuts p = CONVSCOPE_PLAN;
  __shared__ Number shared[kFinishLanes];
  finish(p, blockIdx.x, threadIdx.x, parts, partial, filter, shared);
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
  convolve(with_lengths(p, lengths, CONVSCOPE_FREE_AXES), blockIdx.x * kThreads + threadIdx.x,
           batch, source, filter, bias, target, stage);
}

#endif
#endif

}  // namespace convscope::direct
