// Brings a box of a contiguous tensor into shared memory, in the order that tensor cores read.
//
// There a vector holds one pixel of a bundle of channels (8 halves, or 4 floats), so a filter's tap
// is only another start address in the same box. A row's columns are dealt out to `period` piles:
// eight neighbouring vectors are every period-th pixel, wherever they start.
#pragma once

#ifndef __CUDACC_RTC__
#include "routes/element_kernels.h"
#endif

namespace convscope::tiled {

using namespace elements;

constexpr int kWarp = 32, kTeamWarps = 4, kTeam = kTeamWarps * kWarp;  // a team is a warpgroup
constexpr int kMostTeams = 4, kMostStages = 8;
constexpr int kMostOffsets = 256;  // in the table that says where each term lies in a box
constexpr int kRun = 4;  // pixels that a thread reads at once, from each channel of a bundle

// Where a box lies.
struct Corner {
  Offset start;  // of the sample's group of channels
  int bundle, at[3];
};

// Runs are read whole and aligned, so a row's first begins up to three pixels early. That lead must
// be the same for all of a bundle's channels. Where a channel's length is no multiple of four, a
// bundle therefore takes every second or fourth channel: the order of a sum's terms is ours to
// pick.
CONVSCOPE_INLINE int first_channel_of(int bundle, int lanes, int spread) {
  return (bundle & -spread) * lanes + (bundle & (spread - 1));
}

struct Box {
  const void* tensor;
  Offset sample_stride, group_stride;
  int size[3], channel_stride;
  int channels, spread;        // of one group; the step between those of a bundle
  Divisor runs, rows, layers;  // the digits of a parcel's number, whose rest is its bundle
  int parcels, width;
  int period_bits, pile_pitch, row_pitch, bundle_pitch;  // in vectors

  CONVSCOPE_INLINE int place_of(int column) const {
    return (column & ((1 << period_bits) - 1)) * pile_pitch + (column >> period_bits);
  }
};

struct Tile {
  int sample, group, at[3];  // the last in the target
};

// Cuts the target into tiles, and the filter into slices of as many terms each. A term is one tap
// of a pair of the source's bundles, which is what one matrix instruction takes.
struct Cuts {
  int size[3], extent[3];  // of the target, and of a tile
  int stride[3], padding[3];
  Divisor tiles_along[3], groups;
  Divisor slices, slices_along[3];  // the digits of a slice's number, whose rest is its channels
  int reach[3], bundles, terms;     // of one slice

  CONVSCOPE_INLINE Tile tile_of(unsigned number) const {
    Tile tile;
    tile.at[0] = take(number, tiles_along[0]) * extent[0];  // layers overlap most, so come first
    tile.at[2] = take(number, tiles_along[2]) * extent[2];
    tile.at[1] = take(number, tiles_along[1]) * extent[1];
    tile.group = take(number, groups);
    tile.sample = number;
    return tile;
  }

  // Of the box of the source that joins this tile to this slice.
  CONVSCOPE_INLINE Corner corner_of(const Box& box, const Tile& tile, unsigned slice) const {
    Corner corner;
    corner.start = tile.sample * box.sample_stride + tile.group * box.group_stride;
    CONVSCOPE_UNROLLED for (int i = 2; i >= 0; --i) {
      corner.at[i] = tile.at[i] * stride[i] - padding[i] + take(slice, slices_along[i]) * reach[i];
    }
    corner.bundle = slice * bundles;
    return corner;
  }
};

// Where a thread's ith sum of a product lies, among its team's 64 rows and the product's columns.
CONVSCOPE_INLINE int row_of(int thread, int i) {
  return thread % kTeam / kWarp * 16 + i / 2 % 2 * 8 + thread % kWarp / 4;
}
CONVSCOPE_INLINE int column_of(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

// One run of each channel of a bundle, on its way through a thread's registers.
template <class T>
struct Parcel {
  AsWords<T, kRun> runs[kLanes<T>];
  int row, column;  // in the box: the row's start, in vectors, and the first pixel's column

  CONVSCOPE_INLINE void fetch(const Box& box, const Corner& corner, int number) {
    unsigned rest = number;
    const int run = take(rest, box.runs), y = take(rest, box.rows), z = take(rest, box.layers);
    const int channel = first_channel_of(corner.bundle + rest, kLanes<T>, box.spread);
    const int layer = corner.at[0] + z, line = corner.at[1] + y;
    const bool inside =
        unsigned(layer) < unsigned(box.size[0]) && unsigned(line) < unsigned(box.size[1]);
    const int pixel = (inside ? layer * box.size[1] + line : 0) * box.size[2] + corner.at[2];
    const T* from = static_cast<const T*>(box.tensor) +
                    (corner.start + Offset(channel) * box.channel_stride + pixel);
    row = rest * box.bundle_pitch + (z * box.rows.value + y) * box.row_pitch;
    column = number < box.parcels ? run * kRun - lead_of(from) % kRun : box.width;
    from += column;
    const int x = corner.at[2] + column;
    const bool wanted = inside && column < box.width && x > -kRun && x < box.size[2];
    const int channels = wanted ? box.channels - channel : 0;
    CONVSCOPE_UNROLLED for (int i = 0; i < kLanes<T>; ++i) {
      runs[i].words = {};
      if (i * box.spread < channels) read(runs[i], from);
      from += Offset(box.spread) * box.channel_stride;
    }
  }

  CONVSCOPE_INLINE void put(const Box& box, const Corner& corner, Vector<T>* stage) const {
    CONVSCOPE_UNROLLED for (int i = 0; i < kRun; ++i) {
      const bool kept = unsigned(column + i) < unsigned(box.width);
      const bool inside = unsigned(corner.at[2] + column + i) < unsigned(box.size[2]);
      const int place = row + box.place_of(column + i);
      write(stage, place, {word_of(i, 0), word_of(i, 1), word_of(i, 2), word_of(i, 3)},
            kept && inside);
      write(stage, place, {}, kept && !inside);
    }
  }

 private:
  CONVSCOPE_INLINE static void read(AsWords<T, kRun>& to, const T* from) {
#ifdef __CUDACC_RTC__
    unsigned* const w = to.words.items;
    if constexpr (sizeof(T) == 2) {
      asm volatile("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
    } else {
      asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                   : "l"(from));
    }
#else
    to.run = run_at<kRun>(from);
#endif
  }

  // With no branch, so that a thread's writes overlap.
  CONVSCOPE_INLINE static void write(Vector<T>* stage, int place, const Vector<unsigned>& words,
                                     bool wanted) {
#ifdef __CUDACC_RTC__
    const unsigned* const w = words.items;
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.b32 [%0], {%1, %2, %3, %4};}" ::"r"(
            unsigned(__cvta_generic_to_shared(stage)) + place * kWidestAccess),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(int(wanted))
        : "memory");
#else
    if (wanted) __builtin_memcpy(static_cast<void*>(stage + place), &words, sizeof words);
#endif
  }

  // The kth word of a pixel's vector.
  CONVSCOPE_INLINE unsigned word_of(int pixel, int k) const {
    unsigned word;
    if constexpr (sizeof(T) == 2) {
      const unsigned low = runs[2 * k].words.items[pixel / 2];
      const unsigned high = runs[2 * k + 1].words.items[pixel / 2];
#ifdef __CUDACC_RTC__
      word = __byte_perm(low, high, pixel % 2 ? 0x7632 : 0x5410);
#else
      word = pixel % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
#endif
    } else {
      word = runs[k].words.items[pixel];
#ifdef __CUDACC_RTC__  // or the tensor core would truncate
      asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
    }
    return word;
  }
};

// What one loading warp has in flight: a `load` is this many parcels for each of its lanes.
template <class T, int kParcels>
struct Load {
  Parcel<T> parcels[kParcels];

  CONVSCOPE_INLINE void fetch(const Box& box, const Corner& corner, int load, int lane) {
    CONVSCOPE_UNROLLED for (int i = 0; i < kParcels; ++i) {
      parcels[i].fetch(box, corner, (load * kParcels + i) * kWarp + lane);
    }
  }

  CONVSCOPE_INLINE void put(const Box& box, const Corner& corner, Vector<T>* stage) const {
    CONVSCOPE_UNROLLED for (int i = 0; i < kParcels; ++i) parcels[i].put(box, corner, stage);
  }
};

}  // namespace convscope::tiled
