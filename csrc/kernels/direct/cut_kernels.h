// How the direct route cuts a problem among threads, and where a thread finds its values.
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
constexpr int kWidestTile = 8;  // channels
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
  int sums_bias;               // backward_filter also sums the target, for each channel
  int whole_rows;              // a tile is as wide as the target, so it knows where the padding is
  // If `sliding`, a tile is one row, and a thread takes it down a strip of `height` rows.
  int sliding, height;
  int lead;  // the rows by which a sliding thread has the cache load ahead of it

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
  CONVSCOPE_INLINE constexpr int sums() const { return weights() + sums_bias * channels(); }
  CONVSCOPE_INLINE constexpr int strips() const {
    return sliding ? (rows.target - 1u) / height + 1 : 1;
  }
  CONVSCOPE_INLINE constexpr int row_tiles() const { return sliding ? 1 : rows.tiles(); }
  CONVSCOPE_INLINE constexpr Offset tiles_in_sample() const {  // of one strip
    return Offset(layers.target) * row_tiles() * columns.tiles();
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

// What a kernel is told at its launch. Only one for any size needs more than the height.
struct Lengths {
  int source[3], target[3], height;
};

CONVSCOPE_INLINE TileCuts with_lengths(TileCuts p, const Lengths& lengths, int rank) {
  const auto set = [&](BandedAxis& axis, int i) {
    axis.source = lengths.source[i];
    axis.target = lengths.target[i];
  };
  if (rank > 2) set(p.layers, 0);
  if (rank > 1) set(p.rows, 1);
  if (rank > 0) set(p.columns, 2);
  p.height = lengths.height;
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
  int strip = 0;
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

// Calls visit(slot in the tile, slot in the band, source value) for one row of each.
template <class Visit>
CONVSCOPE_INLINE void each_row_product(const TileCuts& p, const Number* stretch, int target_row,
                                       int tap_row, const Band& band, Visit visit) {
  const int first = p.first_column(), wide = p.source_width();
  CONVSCOPE_UNROLLED for (int tap = 0; tap < p.columns.band; ++tap) {
    // Multiplying by zero instead would carry a NaN further than the filter reaches.
    if (!p.rows.has_tap(band.row, tap_row) || !p.columns.has_tap(band.column, tap)) continue;
    CONVSCOPE_UNROLLED for (int column = 0; column < p.columns.tile; ++column) {
      const int at = p.columns.source_of(column, tap);
      if (at == kNowhere || (p.whole_rows && unsigned(at) >= unsigned(p.columns.source))) continue;
      CONVSCOPE_UNROLLED for (int c = 0; c < p.width; ++c) {
        visit((target_row * p.columns.tile + column) * p.width + c,
              (tap_row * p.columns.band + tap) * p.width + c,
              stretch[(at - first) * wide + c % wide]);
      }
    }
  }
}

CONVSCOPE_INLINE void read_band(const TileCuts& p, const void* filter, const Tile& tile,
                                const Band& band, Number* weights) {
  each_tap(p, tile.channel, band, [&](Offset at, bool exists, int slot) {
    if (p.in_place())
      return read(static_cast<const Element*>(filter) + at, 1, exists, weights + slot);
    CONVSCOPE_UNROLLED for (int c = 0; c < p.width; c += p.channel_run()) {
      read(static_cast<const Number*>(filter) + at + c, p.channel_run(), exists,
           weights + slot + c);
    }
  });
}

CONVSCOPE_INLINE void write_tile(const TileCuts& p, const Tile& tile, const Number* sums,
                                 Element* target) {
  each_run(p, tile, [&](Offset at, int count, bool exists, int slot, int step) {
    if (exists) write(target + at, count, sums + slot, step);
  });
}

// In backward_filter, the bias's sums follow those of the band.
CONVSCOPE_INLINE void add_for_bias(const TileCuts& p, const Number* gradients, Number* sums) {
  CONVSCOPE_UNROLLED for (int slot = 0; slot < p.sums_bias * p.tile_size(); ++slot) {
    sums[p.band_size() + slot % p.width] += gradients[slot];
  }
}

}  // namespace convscope::direct
