// Brings a box of a tensor into shared memory, in the order that tensor cores read.
//
// There a vector holds one pixel of a bundle of channels (8 halves, or 4 floats), so a filter's tap
// is only another start address in the same box. A row's columns are dealt out to `period` piles:
// eight neighbouring vectors are every period-th pixel, wherever they start.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/common/element_kernels.h"
#endif

namespace convscope::tiled {

using namespace elements;

constexpr int kWarp = 32, kTeamWarps = 4, kTeam = kTeamWarps * kWarp;  // a team is a warpgroup
constexpr int kMostTeams = 4, kMostStages = 8;
constexpr int kMostOffsets = 256;  // in the table that says where each term lies in a box
constexpr int kSkipped = -1;       // there, a product that the term has no part in
constexpr int kRun = 4;  // pixels that a thread reads at once, from each channel of a bundle

// Where a box lies.
struct Corner {
  Offset start;  // of the sample's group of channels
  int bundle, at[3];
};

// Runs are read whole and aligned, so a row's first begins up to three pixels early. That lead must
// be the same for all of a bundle's channels. Where a channel's length is no multiple of four, a
// bundle therefore takes every second or fourth channel, and the filter is packed to match.
CONVSCOPE_INLINE int first_channel_of(int bundle, int lanes, int spread) {
  return (bundle & -spread) * lanes + (bundle & (spread - 1));
}

// A source with too few channels to fill a bundle is gathered: the taps along a row count as
// further channels, and the box has a column for each of the target's. Offsets in a sample have 32
// bits.
struct Gathering {
  Divisor channels;  // the source's own, which are the lower digit; zero if it is not gathered
  unsigned stride, padding, dilation;  // along a row
  unsigned channel_stride, pixel_stride;
};

struct Box {
  const void* tensor;
  Offset sample_stride, group_stride;
  int layout, stride;  // the latter of channels, or with channels last of pixels
  int size[3];
  int channels, spread;                 // of one group; the step between those of a bundle
  Divisor bundles, runs, rows, layers;  // the digits of a parcel's number
  int parcels, width;
  int period_bits, pile_pitch, row_pitch, bundle_pitch;  // in vectors
  Gathering gathering;

  // A GPU's kernel knows these, and holds no code for the other cases.
#ifdef CONVSCOPE_CHANNELS_LAST
  CONVSCOPE_INLINE bool channels_last() const { return CONVSCOPE_CHANNELS_LAST; }
  CONVSCOPE_INLINE bool has_two_piles() const { return CONVSCOPE_TWO_PILES && period_bits == 1; }
  CONVSCOPE_INLINE bool gathered() const { return CONVSCOPE_GATHERS && gathering.channels.value; }
#else
  CONVSCOPE_INLINE bool channels_last() const { return layout; }
  CONVSCOPE_INLINE bool has_two_piles() const { return period_bits == 1; }
  CONVSCOPE_INLINE bool gathered() const { return gathering.channels.value; }
#endif

  // Whether a thread reads whole vectors, or else runs of each channel that it must turn over.
  CONVSCOPE_INLINE bool by_pixel() const { return channels_last() || gathered(); }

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
  int gap_bits;  // along a row, the target has 2^gap_bits pixels for each of the source's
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
      corner.at[i] = (tile.at[i] >> (i == 2 ? gap_bits : 0)) * stride[i] - padding[i] +
                     take(slice, slices_along[i]) * reach[i];
    }
    corner.bundle = slice * bundles;
    return corner;
  }
};

// Has a GPU's compiler work a value out by here, and not again wherever it is used.
template <class Word>
CONVSCOPE_INLINE void settle([[maybe_unused]] Word& word) {
#ifdef __CUDACC_RTC__
  asm volatile("" : "+r"(word));
#endif
}

// Rounds a float to TF32, which a tensor core would do by truncating.
CONVSCOPE_INLINE unsigned as_multiplied(unsigned word) {
#ifdef CONVSCOPE_FLOAT32
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
  return word;
}

// As put_run(), whose writes a GPU's compiler splits up to share them with those of unaligned rows.
template <class T, int N>
CONVSCOPE_INLINE void store_run(T* to, const Run<T, N>& run) {
#ifdef __CUDACC_RTC__
  const AsWords<T, N> both = {run};
  const unsigned* const w = both.words.items;
  if constexpr (sizeof run >= kWidestAccess) {
    CONVSCOPE_UNROLLED for (int i = 0; i < N / kLanes<T>; ++i) {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to + i * kLanes<T>),
                   "r"(w[4 * i]), "r"(w[4 * i + 1]), "r"(w[4 * i + 2]), "r"(w[4 * i + 3]));
    }
  } else if constexpr (sizeof run == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(w[0]), "r"(w[1]));
  } else
#endif
  {
    put_run(to, run);
  }
}

// Where a thread's ith sum of a product lies, among its team's 64 rows and the product's columns.
CONVSCOPE_INLINE int row_of(int thread, int i) {
  return thread % kTeam / kWarp * 16 + i / 2 % 2 * 8 + thread % kWarp / 4;
}
CONVSCOPE_INLINE int column_of(int thread, int i) { return i / 4 * 8 + thread % 4 * 2 + i % 2; }

// One run of a bundle, on its way through a thread's registers.
template <class T>
struct Parcel {
  unsigned words[16];  // in the tensor's order
  int row, column;     // in the box: the row's start, in vectors, and the first pixel's column

  CONVSCOPE_INLINE void fetch(const Box& box, const Corner& corner, int number) {
    unsigned rest = number;  // neighbouring lanes take what lies side by side in the tensor
    int bundle = box.by_pixel() ? take(rest, box.bundles) : 0;
    const int run = take(rest, box.runs), y = take(rest, box.rows), z = take(rest, box.layers);
    bundle += rest;
    const int channel = first_channel_of(corner.bundle + bundle, kLanes<T>, box.spread);
    const int layer = corner.at[0] + z, line = corner.at[1] + y;
    const bool inside =
        unsigned(layer) < unsigned(box.size[0]) && unsigned(line) < unsigned(box.size[1]);
    const int pixel = (inside ? layer * box.size[1] + line : 0) * box.size[2] + corner.at[2];
    const T* from = static_cast<const T*>(box.tensor) + corner.start;
    row = bundle * box.bundle_pitch + (z * box.rows.value + y) * box.row_pitch;
    column = number < box.parcels ? run * kRun : box.width + kRun;
    if (box.gathered()) {
      return gather(box, from, pixel - corner.at[2], corner.at[2] + column, channel, inside);
    }
    if (box.channels_last()) {
      from += Offset(pixel + column) * box.stride + channel;
      CONVSCOPE_UNROLLED for (int i = 0; i < kRun; ++i, from += box.stride) {
        const bool wanted = inside && channel < box.channels && column + i < box.width &&
                            unsigned(corner.at[2] + column + i) < unsigned(box.size[2]);
        read<4>(words + 4 * i, from, wanted);
      }
      return;
    }
    from += Offset(channel) * box.stride + pixel;
    column -= lead_of(from) % kRun;
    from += column;
    const int x = corner.at[2] + column;
    const bool wanted = inside && column < box.width && x > -kRun && x < box.size[2];
    const int channels = wanted ? box.channels - channel : 0;
    CONVSCOPE_UNROLLED for (int i = 0; i < kLanes<T>; ++i) {
      read<sizeof(T)>(words + sizeof(T) * i, from, i * box.spread < channels);
      from += Offset(box.spread) * box.stride;
    }
  }

  // With two piles, eight lanes would write to only half of the banks. So four start in the middle.
  CONVSCOPE_INLINE void put(const Box& box, const Corner& corner, int lane,
                            Vector<T>* stage) const {
    const int twist = box.has_two_piles() && !box.by_pixel() ? lane / 2 & 2 : 0;
    CONVSCOPE_UNROLLED for (int i = 0; i < kRun; ++i) {
      const int at = column + (i ^ twist);
      const bool inside = box.by_pixel() || unsigned(corner.at[2] + at) < unsigned(box.size[2]);
      Vector<unsigned> pixel;
      CONVSCOPE_UNROLLED for (int k = 0; k < 4; ++k) {
        const unsigned word = box.by_pixel() ? words[4 * i + k]
                              : twist        ? turned(i ^ 2, k)
                                             : turned(i, k);
        pixel.items[k] = inside ? as_multiplied(word) : 0;
      }
      write(stage, row + box.place_of(at), pixel, unsigned(at) < unsigned(box.width));
    }
  }

 private:
  // From the row that starts at this pixel, for the target's columns from x on.
  CONVSCOPE_INLINE void gather(const Box& box, const T* sample, unsigned row_start, unsigned x,
                               int channel, bool inside) {
    const Gathering& g = box.gathering;
    const int channels = inside && column < box.width ? box.channels - channel : 0;
    CONVSCOPE_UNROLLED for (unsigned& word : words) word = 0;
    CONVSCOPE_UNROLLED for (int lane = 0; lane < kLanes<T>; ++lane) {
      unsigned tap = channel + lane;
      const unsigned own = take(tap, g.channels);
      unsigned at = x * g.stride + tap * g.dilation - g.padding;
      unsigned offset = own * g.channel_stride + (row_start + at) * g.pixel_stride;
      CONVSCOPE_UNROLLED for (int i = 0; i < kRun; ++i) {
        const unsigned bits =
            read_one(sample + offset, lane < channels && at < unsigned(box.size[2]));
        words[4 * i + lane * sizeof(T) / 4] += bits << lane * sizeof(T) % 4 * 8;
        at += g.stride;
        offset += g.stride * g.pixel_stride;
      }
    }
  }

  CONVSCOPE_INLINE static unsigned read_one(const T* from, bool wanted) {
    unsigned bits = 0;
#ifdef __CUDACC_RTC__
#ifdef CONVSCOPE_FLOAT32
#define CONVSCOPE_BITS "u32"
#else
#define CONVSCOPE_BITS "u16"
#endif
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc." CONVSCOPE_BITS
                 " %0, [%1];}"
                 : "+r"(bits)
                 : "l"(from), "r"(int(wanted)));
#else
    if (wanted) __builtin_memcpy(&bits, from, sizeof(T));
#endif
    return bits;
  }

  template <int kWords>
  CONVSCOPE_INLINE static void read(unsigned* to, const T* from, bool wanted) {
    CONVSCOPE_UNROLLED for (int i = 0; i < kWords; ++i) to[i] = 0;
    if (!wanted) return;
#ifdef __CUDACC_RTC__
    if constexpr (kWords == 2) {
      asm volatile("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    } else {
      asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "l"(from));
    }
#else
    __builtin_memcpy(to, from, kWords * sizeof *to);
#endif
  }

  // With no branch, so that a thread's writes overlap.
  CONVSCOPE_INLINE static void write(Vector<T>* stage, int place, const Vector<unsigned>& pixel,
                                     bool wanted) {
#ifdef __CUDACC_RTC__
    const unsigned to = unsigned(__cvta_generic_to_shared(stage)) + place * kWidestAccess;
    const unsigned* const w = pixel.items;
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.shared.v4.b32 [%0], {%1, %2, %3, %4};}" ::"r"(
            to),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]), "r"(int(wanted))
        : "memory");
#else
    if (wanted) __builtin_memcpy(static_cast<void*>(stage + place), &pixel, sizeof pixel);
#endif
  }

  // The kth word of a pixel's vector, out of the channels' runs.
  CONVSCOPE_INLINE unsigned turned(int pixel, int k) const {
    if constexpr (sizeof(T) == 4) return words[4 * k + pixel];
    const unsigned low = words[4 * k + pixel / 2], high = words[4 * k + 2 + pixel / 2];
#ifdef __CUDACC_RTC__
    return __byte_perm(low, high, pixel % 2 ? 0x7632 : 0x5410);
#else
    return pixel % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
#endif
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

  CONVSCOPE_INLINE void put(const Box& box, const Corner& corner, int lane,
                            Vector<T>* stage) const {
    CONVSCOPE_UNROLLED for (int i = 0; i < kParcels; ++i) parcels[i].put(box, corner, lane, stage);
  }
};

}  // namespace convscope::tiled
