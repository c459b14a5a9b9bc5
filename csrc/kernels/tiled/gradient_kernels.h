// The gradients of the filter and the bias.
//
// A block keeps the sums of one slice of the filter, in kChannels of the target's channels, while
// it goes through its share of the tiles. Each warp holds kProducts times 16 rows, which is one
// term of halves or two of floats, and the pixels are what is summed over. The bias is one more
// term, whose source is all ones. A second kernel adds up the shares in a fixed order, so that
// every run gives the same bits.
//
// A team spends longer waiting for a strip than multiplying it. So where fewer teams can hold the
// slice, they form crews, each with its own part of every tile and its own sums.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/tiled/box_kernels.h"
#endif

namespace convscope::tiled {

constexpr int kStrip = 16;  // pixels of one row, in one product: its even ones, and then the odd

struct Job {
  int slice, channel_tile, group, share;
};

// Places in shared memory are in vectors.
struct Gradient {
  static constexpr const char* kName = "convscope_tiled_gradient";

  Box boxes[2];    // of the source, and of the target's gradient. A stage holds both.
  Cuts cuts;       // as if there were one group
  float* partial;  // [crew][block][row][channel]
  int rows, tile_bundles;
  int tiles, shares;
  int crew_warps, crew_extent[3];
  int crew_axis;  // along which the crews' parts follow each other: 1 or 2
  Divisor channel_tiles, groups;
  int loads, source_loads, stages, stage_vectors, source_vectors;
  int offsets[kMostOffsets];  // in the source's box, by term and half of a strip

  // Blocks that read the same pixels run side by side.
  CONVSCOPE_INLINE Job job_of(unsigned block) const {
    Job job;
    job.slice = take(block, cuts.slices);
    job.channel_tile = take(block, channel_tiles);
    job.group = take(block, groups);
    job.share = block;
    return job;
  }

  CONVSCOPE_INLINE Tile tile_of(const Job& job, int number) const {
    Tile tile = cuts.tile_of(number);
    tile.group = job.group;
    return tile;
  }

  CONVSCOPE_INLINE Corner corner_of(const Job& job, const Tile& tile, int side) const {
    if (!side) return cuts.corner_of(boxes[0], tile, job.slice);
    return {tile.sample * boxes[1].sample_stride + tile.group * boxes[1].group_stride,
            job.channel_tile * tile_bundles,
            {tile.at[0], tile.at[1], tile.at[2]}};
  }

  CONVSCOPE_INLINE int stage_place(int stage) const { return kMostStages + stage * stage_vectors; }
  CONVSCOPE_INLINE int source_offset(int term, int bundle, int half) const {
    return offsets[2 * term + half] + bundle * boxes[0].bundle_pitch;
  }
  CONVSCOPE_INLINE int target_offset(int bundle, int half) const {
    return bundle * boxes[1].bundle_pitch + half * boxes[1].pile_pitch;
  }

  // Calls work(its place in the source's box, in the target's, the pixels left in its row).
  template <class Work>
  CONVSCOPE_INLINE void for_each_strip(const Tile& tile, int crew, Work work) const {
    int first[3], end[3];
    CONVSCOPE_UNROLLED for (int i = 0; i < 3; ++i) {
      first[i] = i == crew_axis ? crew * crew_extent[i] : 0;
      end[i] = least(first[i] + crew_extent[i], cuts.size[i] - tile.at[i]);
      settle(end[i]);
    }
    if (first[1] >= end[1] || first[2] >= end[2]) return;
    // One loop, since a row may be a single strip.
    const int source_row = cuts.stride[1] * boxes[0].row_pitch;
    const int source_layer = cuts.stride[0] * boxes[0].rows.value * boxes[0].row_pitch;
    int z = 0, y = first[1], x = first[2];
    CONVSCOPE_ROLLED
    do {
      work(z * source_layer + y * source_row + x / 2u,
           source_vectors + (z * cuts.extent[1] + y) * boxes[1].row_pitch + x / 2u, end[2] - x);
      if ((x += kStrip) >= end[2]) x = first[2], ++y;
      if (y == end[1]) y = first[1], ++z;
    } while (z < end[0]);
  }
};

// A thread adds up one sum's shares, and puts it in its place in the filter or the bias.
struct Total {
  static constexpr const char* kName = "convscope_tiled_reduce";
  static constexpr int kPhases = 1;

  const float* partial;
  void *filter, *bias;
  Offset target_stride, source_stride, tap_stride;  // in the filter
  int sums, shares, terms;
  int sources, targets, source_spread, target_spread;  // the channels of one group
  Divisor channels, rows, slices, channel_tiles, taps;
  Divisor own_sources;  // which are fewer if the source is gathered,
  int gathered_taps;    // by this factor

  template <class T>
  CONVSCOPE_INLINE void step(int, unsigned block, int thread, void*) const {
    const int index = block * kBlockThreads + thread;
    if (index >= sums) return;
    unsigned group = index;
    int column = take(group, channels);
    const int row = take(group, rows), slice = take(group, slices);
    column += take(group, channel_tiles) * channels.value;
    constexpr int kTermRows = 2 * kLanes<T>;
    unsigned pair = slice * terms + row / kTermRows;
    const int tap = take(pair, taps);
    const int source = channel_at(pair * kTermRows + row % kTermRows, kLanes<T>, source_spread);
    const int target = channel_at(column, kLanes<T>, target_spread);
    const bool of_bias = row == terms * kTermRows && !slice && bias;
    if (target >= targets || !(of_bias || (row < terms * kTermRows && source < sources))) return;

    Number sum = 0;
    for (int first = 0; first < shares; first += kAtOnce) {
      float parts[kAtOnce];
      CONVSCOPE_UNROLLED for (int i = 0; i < kAtOnce; ++i) {
        parts[i] = first + i < shares ? partial[Offset(first + i) * sums + index] : 0;
      }
      CONVSCOPE_UNROLLED for (const float part : parts) sum += part;
    }
    const Offset channel = group * targets + target;
    if (of_bias) return void(static_cast<T*>(bias)[channel] = T(sum));
    unsigned gathered_tap = source;
    const Offset at = channel * target_stride + take(gathered_tap, own_sources) * source_stride;
    static_cast<T*>(filter)[at + (tap * gathered_taps + gathered_tap) * tap_stride] = T(sum);
  }

 private:
  static constexpr int kAtOnce = 32;  // reads in flight, since there may be few threads

  CONVSCOPE_INLINE static int channel_at(int place, int lanes, int spread) {
    return first_channel_of(place / lanes, lanes, spread) + place % lanes * spread;
  }
};

#ifdef convscope_tiled_reduce
CONVSCOPE_PHASED_KERNEL(convscope_tiled_reduce, Total, 1)
#endif

#ifdef convscope_tiled_gradient

constexpr int kChannels = CONVSCOPE_CHANNELS, kProducts = CONVSCOPE_PRODUCTS;
constexpr int kTermRows = 2 * kLanes<Element>, kTermsInProduct = 16 / kTermRows;

#ifdef CONVSCOPE_FLOAT16
constexpr unsigned kOnes = 0x3c003c00;
#elif defined(CONVSCOPE_BFLOAT16)
constexpr unsigned kOnes = 0x3f803f80;
#else
constexpr unsigned kOnes = 0x3f800000;
#endif

// A thread's part in a slice.
struct Terms {
  float sums[kProducts][kChannels / 2] = {};
  unsigned rows[kProducts][4];
  int first;      // its warp's first term
  bool has_bias;  // as its last term, which a crew's last warp has to spare

  CONVSCOPE_INLINE Terms(const Gradient& a, int warp)
      : first(warp * kProducts * kTermsInProduct),
        has_bias(warp == a.crew_warps - 1 && a.rows > kTermRows * a.cuts.terms) {
    find_sources(a, threadIdx.x % kWarp);
  }

#ifdef CONVSCOPE_FLOAT32
  // No instruction transposes floats, so each lane reads its own: one channel of a pair of bundles,
  // at two neighbouring vectors. Each half of a strip is then one product deep.
  unsigned sources[kProducts][4];  // in the first strip of a stage, by term and half

  CONVSCOPE_INLINE static unsigned own_address(int vector, int lane) {
    return address_of(vector + lane % 4 * 2) + lane / 4 % 4 * sizeof(float);
  }

  CONVSCOPE_INLINE static unsigned word_at(unsigned address) {
    unsigned word;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
    return word;
  }

  CONVSCOPE_INLINE void find_sources(const Gradient& a, int lane) {
    CONVSCOPE_UNROLLED for (int k = 0; k < 4 * kProducts; ++k) {
      const int term = least(first + k / 2, a.cuts.terms - 1);
      sources[k / 4][k % 4] = own_address(a.source_offset(term, lane / 16, k % 2), lane);
      settle(sources[k / 4][k % 4]);
    }
  }

  CONVSCOPE_INLINE void add_strip(const Gradient& a, int source, int target, int pixels) {
    const int lane = threadIdx.x % kWarp;
    CONVSCOPE_UNROLLED for (int half = 0; half < 2; ++half) {
      CONVSCOPE_UNROLLED for (int k = 0; k < 4 * kProducts; ++k) {
        const int p = k / 4, term = k % 2, next = k / 2 % 2;
        const unsigned word =
            word_at(sources[p][2 * term + half] + (source + next) * kWidestAccess);
        // Past a row's end the target's gradient is zero, but the source there may be a NaN.
        const bool inside = lane % 4 * 4 + 2 * next + half < pixels;
        rows[p][k % 4] = p == kProducts - 1 && term && has_bias ? kOnes : inside ? word : 0;
      }
      CONVSCOPE_UNROLLED for (int j = 0; j < kChannels / 8; ++j) {
        const unsigned at = own_address(target + a.target_offset(2 * j + lane / 16, half), lane);
        const unsigned columns[] = {word_at(at), word_at(at + kWidestAccess)};
        CONVSCOPE_UNROLLED for (int p = 0; p < kProducts; ++p) {
          multiply_add(sums[p] + 4 * j, rows[p], columns[0], columns[1]);
        }
      }
    }
  }
#else
  unsigned sources[kProducts];  // the address that this lane names, in the first strip of a stage

  CONVSCOPE_INLINE void find_sources(const Gradient& a, int lane) {
    CONVSCOPE_UNROLLED for (int p = 0; p < kProducts; ++p) {
      const int term = least(first + p, a.cuts.terms - 1);
      sources[p] = address_of(a.source_offset(term, lane / 8 % 2, lane / 16) + lane % 8);
      settle(sources[p]);
    }
  }

  // wgmma reads the rows from registers while it runs. So they come in two halves, and one is
  // loaded while the other is multiplied.
  CONVSCOPE_INLINE void add_strip(const Gradient& a, int source, int target, int pixels) {
#ifdef CONVSCOPE_WGMMA_SHAPE
    constexpr int kHalf = (kProducts + 1) / 2;
    const Operand columns(target, a.target_offset(0, 1), a.target_offset(1, 0));
    CONVSCOPE_UNROLLED for (int begin = 0; begin < kProducts; begin += kHalf) {
      const int end = least(begin + kHalf, kProducts);
      await_products<(kProducts > 1)>();
      load_rows(begin, end, source, pixels);
      begin_products();
      CONVSCOPE_UNROLLED for (int p = begin; p < end; ++p) {
        asm volatile(CONVSCOPE_WGMMA CONVSCOPE_WGMMA_SUMS ", 1, 1, 1, 1;"
                     : CONVSCOPE_WGMMA_OPERANDS(sums[p])
                     : "r"(rows[p][0]), "r"(rows[p][1]), "r"(rows[p][2]), "r"(rows[p][3]),
                       "l"(columns.at(0)));
      }
      end_products();
    }
#else
    const int lane = threadIdx.x % kWarp;
    load_rows(0, kProducts, source, pixels);
    unsigned columns[4];
    CONVSCOPE_UNROLLED for (int j = 0; j < kChannels / 8; ++j) {
      const int offset = a.target_offset(j + (kChannels > 8 ? lane / 16 : 0), lane / 8 % 2);
      if (j % 2 == 0) load_matrices<true>(columns, address_of(target + offset + lane % 8));
      CONVSCOPE_UNROLLED for (int p = 0; p < kProducts; ++p) {
        multiply_add(sums[p] + 4 * j, rows[p], columns[j % 2 * 2], columns[j % 2 * 2 + 1]);
      }
    }
#endif
  }

  CONVSCOPE_INLINE void load_rows(int begin, int end, int source, int pixels) {
    CONVSCOPE_UNROLLED for (int p = begin; p < end; ++p) {
      load_matrices<true>(rows[p], sources[p] + source * kWidestAccess);
    }
    // Past a row's end the target's gradient is zero, but the source there may be a NaN.
    if (pixels < kStrip) {
      CONVSCOPE_UNROLLED for (int k = 0; k < 4; ++k) {
        const int pixel = threadIdx.x % 4 * 4 + k / 2;
        const unsigned mask = (pixel < pixels ? 0xffff : 0) | (pixel + 2 < pixels ? 0xffff0000 : 0);
        CONVSCOPE_UNROLLED for (int p = begin; p < end; ++p) rows[p][k] &= mask;
      }
    }
    if (end == kProducts) {
      CONVSCOPE_UNROLLED for (unsigned& word : rows[kProducts - 1]) word = has_bias ? kOnes : word;
    }
    CONVSCOPE_UNROLLED for (int k = 4 * begin; k < 4 * end; ++k) { settle(rows[k / 4][k % 4]); }
  }
#endif

  CONVSCOPE_INLINE void store(const Gradient& a, int crew) const {
    float* const partial = a.partial + Offset(crew * gridDim.x + blockIdx.x) * a.rows * kChannels;
    CONVSCOPE_UNROLLED for (int term = 0; term < kProducts * kTermsInProduct; ++term) {
      const bool of_bias = has_bias && term == kProducts * kTermsInProduct - 1;
      if (first + term >= a.cuts.terms && !of_bias) continue;
      const float* const own = sums[term / kTermsInProduct];
      CONVSCOPE_UNROLLED for (int k = 0; k < kChannels / 2; k += 2 * kTermsInProduct) {
        const int i = k + term % kTermsInProduct * 2;
        const int row =
            least(first + term, a.cuts.terms) * kTermRows + row_of(threadIdx.x % kWarp, k);
        store_run(partial + row * kChannels + column_of(threadIdx.x, i),
                  Run<float, 2>{own[i], own[i + 1]});
      }
    }
  }
};

CONVSCOPE_RING_KERNEL(convscope_tiled_gradient, Gradient) {
  const Job job = a.job_of(blockIdx.x);
  const auto load = [&](Loader loader) {
    for (int tile = job.share; tile < a.tiles; tile += a.shares) {
      loader.fill_stage(a.loads, a.stages, [&](const Ring& ring, int number) {
        const int side = number >= a.source_loads;
        const Corner corner = a.corner_of(job, a.tile_of(job, tile), side);
        Load<Element, CONVSCOPE_PARCELS> load;
        load.fetch(a.boxes[side], corner, number - side * a.source_loads, threadIdx.x % kWarp);
        ring.await_empty();
        load.put(a.boxes[side], corner, threadIdx.x % kWarp,
                 shared + a.stage_place(ring.stage) + side * a.source_vectors);
        ring.deliver();
      });
    }
  };
  const auto multiply = [&](int warp) {
    const int crew = warp / a.crew_warps;
    Terms terms(a, warp - crew * a.crew_warps);
    Ring ring;
    for (int tile = job.share; tile < a.tiles; tile += a.shares, ring.advance(a.stages)) {
      const int stage = a.stage_place(ring.stage);
      ring.await_full();
#ifdef CONVSCOPE_WGMMA_SHAPE
      pin(terms.sums);
#endif
      a.for_each_strip(a.tile_of(job, tile), crew, [&](int source, int target, int pixels) {
        terms.add_strip(a, stage + source, stage + target, pixels);
      });
#ifdef CONVSCOPE_WGMMA_SHAPE
      await_products<0>();
      pin(terms.sums);
#endif
      ring.release();
    }
    terms.store(a, crew);
  };
  Ring::open(a.loads);
  take_part(load, multiply);
}

#endif

}  // namespace convscope::tiled
