// A problem as the tiled kernels see it, and the cuts and boxes that all passes' plans are made of.
#pragma once

#include <array>
#include <bit>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "core/problem.h"
#include "kernels/common/counting.h"
#include "kernels/tiled/config.h"

namespace convscope::tiled {

using Sizes = std::array<int64_t, 3>;

// Positions, tiles and steps are counted in 32 bits, with room to add a few. Offsets have 64.
constexpr int64_t kMostCounted = 1 << 30;
constexpr int64_t kLongestStride = 16;

inline int64_t volume_of(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }

// One side of a layer: its input or its output.
struct Side {
  int64_t channels;  // of one group
  bool channels_last;
  Sizes size = {1, 1, 1};
  Gathering gathering = {};

  bool gathered() const { return gathering.channels.value; }
  int64_t own_channels() const { return gathered() ? gathering.channels.value : channels; }
  bool by_pixel() const { return channels_last || gathered(); }
  int spread() const { return by_pixel() ? 1 : kRun / std::gcd<int64_t>(kRun, volume_of(size)); }

  // The last are filled up with zeros.
  int64_t bundles(int lanes) const { return pieces_of(channels, spread() * lanes) * spread(); }
};

// A problem as a forward pass in three dimensions, which makes `places` of the target's pixels.
struct Layer {
  int64_t batch, groups;
  int lanes;  // channels in a bundle
  Side source, target;
  Sizes places, taps = {1, 1, 1}, stride = {1, 1, 1}, padding = {0, 0, 0}, dilation = {1, 1, 1};
  int64_t gap = 1, slack = 0;  // a row of the source is read as if spread out, from `slack` on
  Sizes first_place = {0, 0, 0}, place_step = {1, 1, 1};  // in the target
  Sizes first_tap = {0, 0, 0}, tap_step = {1, 1, 1};      // in the filter

  explicit Layer(const Problem& p)
      : batch(p.input[0]),
        groups(p.groups),
        lanes(kWidestAccess / size_of(p.dtype)),
        source{p.weight[1], p.channels_last != 0},
        target{p.weight[0] / p.groups, p.channels_last != 0} {
    const Shape output = p.shape(kOutput);
    for (int i = 0, axis = 3 - p.rank; i < p.rank; ++i, ++axis) {
      source.size[axis] = p.input[i + 2];
      target.size[axis] = output[i + 2];
      taps[axis] = p.weight[i + 2];
      stride[axis] = p.stride[i];
      padding[axis] = p.padding[i];
      dilation[axis] = p.dilation[i];
    }
    places = target.size;
    const bool thin = source.channels < lanes && (taps[2] > 1 || p.channels_last);
    const bool countable =
        p.input[1] * volume_of(source.size) < kMostCounted && stride[2] <= kLongestStride;
    if (thin && countable && p.pass != Pass::BackwardData) gather_rows();
  }

  void gather_rows() {
    source.gathering = {divisor_of(source.channels),
                        unsigned(std::exchange(stride[2], 1)),
                        unsigned(std::exchange(padding[2], 0)),
                        unsigned(std::exchange(dilation[2], 1)),
                        unsigned(source.channels_last ? 1 : volume_of(source.size)),
                        unsigned(source.channels_last ? groups * source.channels : 1)};
    source.channels *= std::exchange(taps[2], 1);
  }

  // Its backward_data, for the rows in one phase of the stride. Those all meet the same taps, and
  // there must be some: see has_boxes().
  Layer upward(const Sizes& phase) const {
    Layer up = *this;
    std::swap(up.source, up.target);
    up.first_place = phase;
    up.place_step = {stride[0], stride[1], 1};
    up.stride = {1, 1, 1};
    for (int i = 0; i < 3; ++i) {
      const int64_t step = up.place_step[i];
      int64_t& last = up.first_tap[i] = taps[i] - 1;
      while ((last * dilation[i] - phase[i] - padding[i]) % step) --last;
      up.tap_step[i] = -step;
      up.taps[i] = last / step + 1;
      up.padding[i] = (last * dilation[i] - phase[i] - padding[i]) / step;
      up.places[i] = pieces_of(source.size[i] - phase[i], step);
    }
    up.gap = stride[2];
    up.slack = -up.padding[2] & (up.gap - 1);
    up.padding[2] = (up.padding[2] + up.slack) / up.gap;
    return up;
  }

  int64_t pairs() const { return pieces_of(source.bundles(lanes), 2); }

  // Of the source, for this many of the target's places and this many taps.
  int64_t reach(int axis, int64_t some_places, int64_t some_taps) const {
    const int64_t last = (some_places - 1) * stride[axis] + (some_taps - 1) * dilation[axis];
    return (axis == 2 ? (last + slack) / gap : last) + 1;
  }
};

// Neither kernel can run a problem for which this is false.
inline bool has_boxes(const Problem& p) {
  if (p.transposed || p.dtype == DType::Float64 || p.forbids_tf32()) return false;
  const Layer layer(p);
  const int64_t inputs = layer.source.channels, outputs = layer.target.channels;
  for (const Role role : p.operands()) {
    const Side& side = role == kInput ? layer.source : layer.target;
    const bool whole_vectors = role == kWeight || side.channels % layer.lanes == 0;
    if (p.channels_last && !side.gathered() && !whole_vectors) return false;
  }
  double places = 1, terms = std::max(inputs, outputs) + 64;
  for (int i = 0; i < p.rank; ++i) places *= p.input[i + 2] + 2. * p.padding[i];
  for (int i = 0; i < 3; ++i) {
    const int64_t stride = layer.stride[i];
    const bool idle_phase = layer.taps[i] < stride || std::gcd(stride, layer.dilation[i]) > 1;
    if (stride > kLongestStride || (p.pass == Pass::BackwardData && i < 2 && idle_phase)) {
      return false;
    }
    terms *= layer.taps[i];
  }
  return std::has_single_bit<uint64_t>(layer.stride[2]) && places < kMostCounted &&
         terms < kMostCounted && double(p.groups) * std::max(inputs, outputs) < kMostCounted;
}

// The filter's gradient needs its operands transposed, which wgmma does only for halves.
inline bool takes_wgmma(const Problem& p, const Gpu& gpu) {
  return gpu.has_wgmma() && (p.pass != Pass::BackwardFilter || p.dtype != DType::Float32);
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
      const bool keeps_phase =
          axis < 3 || part == whole || part * layer.dilation[2] % layer.gap == 0;
      if (whole % part == 0 && keeps_phase) {
        slices.push_back({taken[0], {taken[1], taken[2], taken[3]}});
      }
    }
    if (whole > most) break;
  }
  return slices;
}

inline Cuts cuts_of(const Layer& layer, const Sizes& extent, const Slice& slice) {
  Cuts cuts{};
  for (int i = 0; i < 3; ++i) {
    cuts.size[i] = layer.places[i];
    cuts.extent[i] = extent[i];
    cuts.stride[i] = layer.stride[i];
    cuts.padding[i] = layer.padding[i];
    cuts.tiles_along[i] = divisor_of(pieces_of(cuts.size[i], extent[i]));
    cuts.slices_along[i] = divisor_of(layer.taps[i] / slice.taps[i]);
    cuts.reach[i] = slice.taps[i] < layer.taps[i] ? slice.taps[i] * layer.dilation[i] : 0;
  }
  cuts.reach[2] /= layer.gap;
  cuts.gap_bits = std::countr_zero<uint64_t>(layer.gap);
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
  const int64_t pixels = volume_of(side.size);
  box.layout = side.channels_last;
  box.stride = side.channels_last ? groups * side.channels : pixels;
  box.group_stride = side.own_channels() * (side.channels_last ? 1 : pixels);
  box.sample_stride = groups * side.own_channels() * pixels;
  box.gathering = side.gathering;
  std::ranges::copy(side.size, box.size);
  box.channels = side.channels;
  box.spread = side.spread();
  box.width = extent[2];
  box.bundles = divisor_of(bundles);
  box.runs = divisor_of(pieces_of(box.width + (side.by_pixel() ? 0 : kRun - 1), kRun));
  box.rows = divisor_of(extent[1]);
  box.layers = divisor_of(extent[0]);
  box.parcels = bundles * extent[0] * extent[1] * box.runs.value;
  box.period_bits = std::countr_zero<unsigned>(period);
  // The pitches send the writes of any eight neighbouring lanes to different banks.
  box.row_pitch = pieces_of(box.runs.value * kRun, period);
  box.pile_pitch = (extent[0] * extent[1] * box.row_pitch) | (period > kRun);
  box.bundle_pitch = period * box.pile_pitch;
  if (side.by_pixel()) box.bundle_pitch += (std::max(8 / bundles, 1) - box.bundle_pitch) & 7;
  return box;
}

// The one that joins a tile to a slice, for `products` that take its pixels in turn, if it fits.
inline std::optional<Box> source_box(const Layer& layer, const Sizes& extent, const Slice& slice,
                                     int products, const Gpu& gpu) {
  Sizes reach;
  double vectors = 2 * slice.pairs;
  for (int i = 0; i < 3; ++i) vectors *= reach[i] = layer.reach(i, extent[i], slice.taps[i]);
  if (vectors > gpu.room()) return {};
  return box_of(layer.source, layer.groups, reach, 2 * slice.pairs,
                layer.stride[2] * products / layer.gap);
}

inline int place_in(const Box& box, const int (&at)[3]) {
  return (at[0] * box.rows.value + at[1]) * box.row_pitch + box.place_of(at[2]);
}

// Where each term's first pixels lie in that box, by term and product.
inline void place_terms(int* offsets, const Box& box, const Layer& layer, const Slice& slice,
                        int products) {
  for (int i = 0; i < slice.terms() * products; ++i) {
    unsigned rest = i;
    int at[3] = {0, 0, static_cast<int>(take(rest, products) * layer.stride[2] + layer.slack)};
    for (int k = 2; k >= 0; --k) at[k] += take(rest, slice.taps[k]) * layer.dilation[k];
    const bool in_gap = at[2] % layer.gap;
    at[2] /= layer.gap;
    offsets[i] = in_gap ? kSkipped : rest * 2 * box.bundle_pitch + place_in(box, at);
  }
}

// The filter's strides along a Layer's three axes.
inline Sizes tap_strides_of(const Problem& p) {
  Sizes strides = {0, 0, 0};
  std::ranges::copy_n(p.strides(kWeight).begin() + 2, p.rank, strides.end() - p.rank);
  return strides;
}

}  // namespace convscope::tiled
