// Plans backward_filter: the slice that a block keeps, its tiles, and how many blocks share them.
#pragma once

#include <cmath>
#include <utility>

#include "kernels/tiled/cycles.h"
#include "kernels/tiled/gradient_kernels.h"
#include "kernels/tiled/layer.h"

namespace convscope::tiled {

// Launch `gradient`, and then `total` on total_blocks() of kBlockThreads.
struct GradientPlan {
  Gradient gradient;
  Total total;
  int blocks, shared_bytes;
  double cost;

  int total_blocks() const { return pieces_of(total.sums, kBlockThreads); }
  int64_t workspace_bytes() const { return int64_t{total.sums} * total.shares * sizeof(float); }

  // The last three are written. The bias is null if the problem has none.
  void bind(const void* input, const void* output, void* bias, void* filter, void* workspace) {
    gradient.boxes[0].tensor = input;
    gradient.boxes[1].tensor = output;
    total.bias = bias;
    total.filter = filter;
    total.partial = gradient.partial = static_cast<float*>(workspace);
  }
};

// Tensor cores round their sums towards zero, so that the error grows with a share's length.
constexpr double kMostProductsInShare = 1 << 13;

// Of a crew's part of a tile: 64 to 1,024 pixels, and nowhere twice as long as they need be.
inline std::vector<Sizes> extents_of(const Sizes& size) {
  std::vector<Sizes> all;
  for (int64_t deep = 1; deep < 2 * size[0] && deep <= 4; deep *= 2) {
    for (int64_t high = 1; high < 2 * size[1] && high <= 16; high *= 2) {
      for (int64_t wide = kStrip; deep * high * wide <= 1024; wide *= 2) {
        if (deep * high * wide >= 64 || wide >= size[2]) all.push_back({deep, high, wide});
        if (wide >= size[2]) break;
      }
    }
  }
  return all;
}

// What is left open until the sizes are known.
struct Division {
  int crews;
  Sizes part;
  Slice slice;
};

inline std::vector<Division> divisions_of(const Layer& layer, const Config& c, bool bias) {
  std::vector<Division> all;
  const std::vector<Sizes> parts = extents_of(layer.places);
  for (int crews = 1; crews <= c.teams; ++crews) {
    const int held = c.teams / crews * kTeamWarps * c.products * 8 / layer.lanes;
    if (c.teams % crews) continue;
    for (const Slice& slice : slices_of(layer, std::min(held - bias, kMostOffsets / 2))) {
      for (const Sizes& part : parts) all.push_back({crews, part, slice});
    }
  }
  return all;
}

inline int64_t jobs_of(const Gradient& a) {  // blocks for each share
  return int64_t{a.groups.value} * a.channel_tiles.value * a.cuts.slices.value;
}

// Sets all but the offsets. False if two stages do not fit, or there is too much to count.
inline bool lay_out(Gradient& a, const Layer& layer, const Config& c, const Division& division,
                    bool bias, const Gpu& gpu) {
  const Slice& slice = division.slice;
  Sizes extent = division.part;
  std::ranges::copy(extent, a.crew_extent);
  a.crew_warps = c.teams / division.crews * kTeamWarps;
  a.crew_axis = extent[1] < layer.places[1] ? 1 : 2;
  extent[a.crew_axis] *= division.crews;
  const std::optional<Box> box = source_box(layer, extent, slice, 2, gpu);
  if (!box) return false;
  a.tile_bundles = c.channels / layer.lanes;
  a.boxes[0] = *box;
  a.boxes[1] = box_of(layer.target, layer.groups, extent, a.tile_bundles, 2);
  // Floats are read from every second vector of two bundles at once, which must use other banks.
  for (Box& each : a.boxes) each.bundle_pitch |= layer.lanes == 4 && !each.by_pixel();
  a.cuts = cuts_of(layer, extent, slice);
  a.groups = std::exchange(a.cuts.groups, divisor_of(1));
  a.channel_tiles = divisor_of(pieces_of(layer.target.bundles(layer.lanes), a.tile_bundles));
  a.rows = 2 * layer.lanes * (a.cuts.terms + bias);
  a.source_vectors = a.cuts.bundles * a.boxes[0].bundle_pitch;
  a.stage_vectors = a.source_vectors + a.tile_bundles * a.boxes[1].bundle_pitch;
  a.stages = gpu.stages(0, a.stage_vectors);
  const double tiles = layer.batch * tiles_of(a.cuts), jobs = jobs_of(a);
  if (a.stages < 2 || tiles >= kMostCounted) return false;
  a.tiles = tiles;
  a.source_loads = c.loads_of(a.boxes[0]);
  a.loads = std::max(a.source_loads + c.loads_of(a.boxes[1]), c.least_loads(a.stages));

  // As many as fill the waves that the fewest would begin.
  const double fewest =
      std::ceil(tiles * volume_of(division.part) / (2 * layer.lanes) / kMostProductsInShare);
  const double waves = std::ceil(fewest * jobs / gpu.processors);
  a.shares = std::min(tiles, waves * gpu.processors / jobs);
  return jobs * a.shares * division.crews * a.rows * c.channels < kMostCounted;
}

inline int crews_of(const Gradient& a, const Config& c) {
  return c.teams * kTeamWarps / a.crew_warps;
}

inline double cost_of(const Gradient& a, const Layer& layer, const Config& c, const Gpu& gpu) {
  double strips = 1;  // of the first crew, in the average tile
  for (int i = 0; i < 3; ++i) {
    const int whole = layer.places[i] / a.cuts.extent[i], rest = layer.places[i] % a.cuts.extent[i];
    const int unit = i == 2 ? kStrip : 1;
    strips *=
        (1. * whole * a.crew_extent[i] / unit + pieces_of(std::min(rest, a.crew_extent[i]), unit)) /
        a.cuts.tiles_along[i].value;
  }
  cycles::Stage stage;
  stage.products = strips * c.products * c.teams * 8 / layer.lanes;
  stage.waiting = strips * 275;
  for (const Box& box : a.boxes) stage.bring(box);
  const double tile = stage.time(c, a.loads, a.stage_place(a.stages), gpu) + 200;
  return pieces_of(jobs_of(a) * a.shares, gpu.processors) *
         (pieces_of(a.tiles, a.shares) * tile + .7 * crews_of(a, c) * a.rows * c.channels);
}

inline Total total_for(const Gradient& a, const Layer& layer, const Config& c, const Problem& p) {
  const Shape strides = p.strides(kWeight);
  Total total{};
  total.target_stride = strides[0];
  total.source_stride = strides[1];
  total.tap_stride = strides.back();
  total.sums = jobs_of(a) * a.rows * c.channels;
  total.shares = a.shares * crews_of(a, c);
  total.terms = a.cuts.terms;
  total.sources = layer.source.channels;
  total.own_sources = divisor_of(layer.source.own_channels());
  total.gathered_taps = total.sources / total.own_sources.value;
  total.targets = layer.target.channels;
  total.source_spread = layer.source.spread();
  total.target_spread = layer.target.spread();
  total.channels = divisor_of(c.channels);
  total.rows = divisor_of(a.rows);
  total.slices = a.cuts.slices;
  total.channel_tiles = a.channel_tiles;
  total.taps = divisor_of(volume_of(layer.taps));
  return total;
}

// The cheapest plan, or nothing if this kernel cannot run this problem on that GPU.
inline std::optional<GradientPlan> plan_gradient(const Problem& p, const Config& c,
                                                 const Gpu& gpu) {
  const int for_product = p.dtype == DType::Float32 ? 8 : 5;
  if (c.window != 1 || !c.fits(gpu, 24 + for_product * c.products + (c.wgmma ? 8 : 0))) return {};
  if (c.wgmma && !takes_wgmma(p, gpu)) return {};
  if (p.pass != Pass::BackwardFilter || !has_boxes(p)) return {};
  const Layer layer(p);
  GradientPlan plan{};
  Gradient& a = plan.gradient;
  std::optional<Division> best;
  for (const Division& division : divisions_of(layer, c, p.has_bias())) {
    if (!lay_out(a, layer, c, division, p.has_bias(), gpu)) continue;
    const double cost = cost_of(a, layer, c, gpu);
    if (!best || cost < plan.cost) best = division, plan.cost = cost;
  }
  if (!best) return {};
  lay_out(a, layer, c, *best, p.has_bias(), gpu);
  place_terms(a.offsets, a.boxes[0], layer, best->slice, 2);
  plan.total = total_for(a, layer, c, p);
  plan.blocks = jobs_of(a) * a.shares;
  plan.shared_bytes = a.stage_place(a.stages) * kWidestAccess;
  return plan;
}

}  // namespace convscope::tiled
