// What is compiled into a tiled kernel, and what the plans of its passes share. Free of ATen.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <optional>
#include <vector>

#include "core/problem.h"
#include "kernels/tiled/box_kernels.h"

namespace convscope::tiled {

struct Gpu {
  int architecture;  // 90 for sm_90
  int processors;
  int shared_bytes;  // the most that a block can ask for

  int room() const { return shared_bytes / kWidestAccess - kMostStages; }  // past the barriers
};

// Its members are an id's parameters. None depends on a size, so one kernel serves many layers.
struct Config {
  int wgmma;     // or else mma.sync
  int channels;  // that a block writes: the columns of a product
  int products;  // of 64 rows, that each team holds the sums of
  int teams;     // that multiply
  int loaders;   // teams that load
  int parcels;   // that each loading thread has in flight

  bool operator==(const Config&) const = default;

  int threads() const { return (teams + loaders) * kTeam; }
  int loads_of(const Box& box) const { return (box.parcels - 1) / (parcels * kWarp) + 1; }
  int least_loads(int stages) const { return (loaders * kTeamWarps - 1) / stages + 1; }
  int sums() const { return products * channels / 2; }

  // Each thread starts with an even share. With wgmma the loaders hand over what they can spare.
  int even_registers() const { return std::min(512 / (teams + loaders) / 8 * 8, 248); }
  int least_loader_registers() const { return std::max(40, 8 + 24 * parcels); }
  int loader_registers() const {
    return wgmma ? std::min(least_loader_registers(), even_registers()) : even_registers();
  }
  int team_registers() const {
    const int spared = loaders * (even_registers() - loader_registers());
    return std::min(even_registers() + spared / teams / 8 * 8, 248);
  }

  // Whether it can run there, if a team's thread needs this many registers beside its sums.
  bool fits(const Gpu& gpu, int other_registers) const {
    const auto within = [](int value, int least, int most) {
      return least <= value && value <= most;
    };
    return gpu.architecture >= 80 && within(wgmma, 0, gpu.architecture == 90) &&
           within(channels, 8, 256) && (channels == 8 || channels % 16 == 0) &&
           within(products, 1, 16) && within(teams, 1, kMostTeams) && within(loaders, 1, 2) &&
           within(parcels, 1, 4) && least_loader_registers() <= loader_registers() &&
           sums() + other_registers <= team_registers();
  }
};

using Sizes = std::array<int64_t, 3>;

// Positions, tiles and steps are counted in 32 bits, with room to add a few. Offsets have 64.
constexpr int64_t kMostCounted = 1 << 30;

inline int64_t pieces_of(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }
inline int64_t volume_of(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

inline Divisor divisor_of(int64_t value) {
  const int shift = 31 + std::bit_width<uint64_t>(value - 1);
  return {static_cast<int>(value), shift,
          static_cast<unsigned>(pieces_of(int64_t{1} << shift, value))};
}

// One side of a layer: its input or its output.
struct Side {
  int64_t channels;  // of one group
  Sizes size = {1, 1, 1};

  int spread() const { return kRun / std::gcd<int64_t>(kRun, volume_of(size)); }

  // The last are filled up with zeros.
  int64_t bundles(int lanes) const { return pieces_of(channels, spread() * lanes) * spread(); }
};

// A problem as a forward pass in three dimensions.
struct Layer {
  int64_t batch, groups;
  int lanes;  // channels in a bundle
  Side source, target;
  Sizes taps = {1, 1, 1}, stride = {1, 1, 1}, padding = {0, 0, 0}, dilation = {1, 1, 1};

  explicit Layer(const Problem& p)
      : batch(p.input[0]),
        groups(p.groups),
        lanes(kWidestAccess / size_of(p.dtype)),
        source{p.weight[1]},
        target{p.weight[0] / p.groups} {
    const Shape output = p.shape(kOutput);
    const bool upward = p.pass == Pass::BackwardData;
    for (int i = 0, axis = 3 - p.rank; i < p.rank; ++i, ++axis) {
      source.size[axis] = p.input[i + 2];
      target.size[axis] = output[i + 2];
      taps[axis] = p.weight[i + 2];
      stride[axis] = p.stride[i];
      dilation[axis] = p.dilation[i];
      padding[axis] = upward ? (taps[axis] - 1) * p.dilation[i] - p.padding[i] : p.padding[i];
    }
    if (upward) std::swap(source, target);
  }

  int64_t pairs() const { return pieces_of(source.bundles(lanes), 2); }

  // Of the source, for this many places of the target and this many taps.
  int64_t reach(int axis, int64_t places, int64_t some_taps) const {
    return (places - 1) * stride[axis] + (some_taps - 1) * dilation[axis] + 1;
  }

  // Whether a place within one channel, a channel and a term can each be counted.
  bool countable() const {
    double places = 1;
    if (double(pairs()) * volume_of(taps) >= kMostCounted) return false;
    for (int i = 0; i < 3; ++i) {
      if (stride[i] > 1024) return false;
      places *= source.size[i] + 2. * std::abs(padding[i]) + (taps[i] - 1.) * dilation[i];
    }
    return places < kMostCounted &&
           double(batch) * groups * std::max(source.channels, target.channels) < kMostCounted;
  }
};

// Neither kernel can run a problem for which this is false.
inline bool has_boxes(const Problem& p) {
  if (p.transposed || p.channels_last || p.dtype == DType::Float64 || p.forbids_tf32())
    return false;
  const Layer layer(p);
  return layer.countable() &&
         (p.pass == Pass::BackwardData ? volume_of(layer.stride) == 1
                                       : std::has_single_bit<uint64_t>(layer.stride[2]));
}

struct Slice {
  int64_t pairs;
  Sizes taps;

  int terms() const { return pairs * volume_of(taps); }
};

// A slice's terms follow each other in the filter. So it takes all of the last axes' taps, and an
// even part of one more axis, the channels being the first.
inline std::vector<Slice> slices_of(const Layer& layer, int most_terms) {
  std::vector<Slice> slices;
  std::array<int64_t, 4> taken = {1, 1, 1, 1};
  for (int axis = 3; axis >= 0; --axis) {
    const int64_t whole = axis ? layer.taps[axis - 1] : layer.pairs();
    const int64_t most = most_terms / (taken[1] * taken[2] * taken[3]);
    for (int64_t part = axis == 3 ? 1 : 2; part <= std::min(whole, most); ++part) {
      taken[axis] = part;
      if (whole % part == 0) slices.push_back({taken[0], {taken[1], taken[2], taken[3]}});
    }
    if (whole > most) break;
  }
  return slices;
}

inline Cuts cuts_of(const Layer& layer, const Sizes& extent, const Slice& slice) {
  Cuts cuts{};
  for (int i = 0; i < 3; ++i) {
    cuts.size[i] = layer.target.size[i];
    cuts.extent[i] = extent[i];
    cuts.stride[i] = layer.stride[i];
    cuts.padding[i] = layer.padding[i];
    cuts.tiles_along[i] = divisor_of(pieces_of(cuts.size[i], extent[i]));
    cuts.slices_along[i] = divisor_of(layer.taps[i] / slice.taps[i]);
    cuts.reach[i] = slice.taps[i] < layer.taps[i] ? slice.taps[i] * layer.dilation[i] : 0;
  }
  cuts.groups = divisor_of(layer.groups);
  cuts.bundles = 2 * slice.pairs;
  cuts.terms = slice.terms();
  cuts.slices = divisor_of(layer.pairs() * volume_of(layer.taps) / cuts.terms);
  return cuts;
}

inline double tiles_of(const Cuts& cuts) {  // of one sample and group
  return double(cuts.tiles_along[0].value) * cuts.tiles_along[1].value * cuts.tiles_along[2].value;
}

// A box of this extent and depth. The caller has seen to it that it is small.
inline Box box_of(const Side& side, int64_t groups, const Sizes& extent, int bundles, int period) {
  Box box{};
  box.channel_stride = volume_of(side.size);
  box.group_stride = side.channels * box.channel_stride;
  box.sample_stride = groups * box.group_stride;
  std::ranges::copy(side.size, box.size);
  box.channels = side.channels;
  box.spread = side.spread();
  box.width = extent[2];
  box.runs = divisor_of(pieces_of(box.width + kRun - 1, kRun));
  box.rows = divisor_of(extent[1]);
  box.layers = divisor_of(extent[0]);
  box.parcels = bundles * extent[0] * extent[1] * box.runs.value;
  box.period_bits = std::countr_zero<unsigned>(period);
  box.pile_pitch = pieces_of(box.width, period) | (period > kRun);  // odd, to spare the banks
  box.row_pitch = period * box.pile_pitch;
  box.bundle_pitch = extent[0] * extent[1] * box.row_pitch;
  return box;
}

// The one that joins a tile to a slice, for `products` that take its pixels in turn, if it fits.
inline std::optional<Box> source_box(const Layer& layer, const Sizes& extent, const Slice& slice,
                                     int products, const Gpu& gpu) {
  Sizes reach;
  double vectors = 2 * slice.pairs;
  for (int i = 0; i < 3; ++i) vectors *= reach[i] = layer.reach(i, extent[i], slice.taps[i]);
  if (vectors > gpu.room()) return {};
  return box_of(layer.source, layer.groups, reach, 2 * slice.pairs, layer.stride[2] * products);
}

inline int place_in(const Box& box, const int (&at)[3]) {
  return (at[0] * box.rows.value + at[1]) * box.row_pitch + box.place_of(at[2]);
}

// Where each term's first pixels lie in that box, by term and product.
inline void place_terms(int* offsets, const Box& box, const Layer& layer, const Slice& slice,
                        int products) {
  for (int i = 0; i < slice.terms() * products; ++i) {
    unsigned rest = i;
    int at[3] = {0, 0, static_cast<int>(take(rest, products) * layer.stride[2])};
    for (int k = 2; k >= 0; --k) at[k] += take(rest, slice.taps[k]) * layer.dilation[k];
    offsets[i] = rest * 2 * box.bundle_pitch + place_in(box, at);
  }
}

// What the cost model knows of a processor, in cycles. It only ranks: the tuner measures.
namespace cycles {

constexpr double kSharedBytes = 128, kCacheBytes = 32, kMemoryBytes = 14;  // moved in one

// One product of 64 rows, on the tensor cores or in reading its operands, whichever is longer.
inline double of_product(const Config& c, double other_bytes) {
  const double columns = c.channels * 32. * (c.wgmma ? 1 : 4. / c.products);
  return std::max(c.channels * (c.wgmma ? .5 : .8), (2048 + columns + other_bytes) / kSharedBytes);
}

// Each waits for memory once, and then turns its parcels over.
inline double of_loads(const Config& c, int loads) {
  return loads * (900. + 350 * c.parcels) / (c.loaders * kTeamWarps);
}

// Two things that should overlap, and never quite do.
inline double of_both(double one, double other) {
  return std::max(one, other) + .25 * std::min(one, other);
}

}  // namespace cycles

}  // namespace convscope::tiled
