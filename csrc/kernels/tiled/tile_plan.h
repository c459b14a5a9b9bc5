// Plans forward and backward_data: the shape of a tile, what each step takes, and where it lies.
#pragma once

#include "kernels/tiled/cycles.h"
#include "kernels/tiled/layer.h"
#include "kernels/tiled/tile_kernels.h"

namespace convscope::tiled {

// Launch `packing` on packing_blocks() of kBlockThreads, and then `tiling`.
struct TilePlan {
  Packing packing;
  Tiling tiling;
  int blocks, shared_bytes;
  double cost;

  int packing_blocks() const { return pieces_of(packing.vectors, kBlockThreads); }
  int64_t workspace_bytes() const { return int64_t{packing.vectors} * kWidestAccess; }

  // The bias may be null. The target and the workspace are aligned to kWidestAccess.
  void bind(const void* source, const void* filter, const void* bias, void* target,
            void* workspace) {
    tiling.box.tensor = source;
    packing.filter = filter;
    packing.bias = bias;
    tiling.target = target;
    tiling.packed = packing.packed = workspace;
  }
};

// A tile's shape is left open until the sizes are known.
struct Formation {
  int line_axis;  // along which a team's lines follow each other
  Sizes teams;    // along each axis

  int team_extent(const Config& c, int axis) const {
    return (axis == 2 ? 8 * c.products : 1) * (axis == line_axis ? kLines : 1);
  }
};

inline std::vector<Formation> formations_of(const Sizes& size, int teams) {
  std::vector<Formation> all;
  for (int axis = 0; axis < 3; ++axis) {
    if (axis < 2 && size[axis] == 1) continue;
    for (int deep = 1; deep <= std::min<int64_t>(teams, size[0]); ++deep) {
      for (int high = 1; high <= std::min<int64_t>(teams, size[1]); ++high) {
        if (teams % (deep * high) == 0) all.push_back({axis, {deep, high, teams / (deep * high)}});
      }
    }
  }
  return all;
}

// Sets all but the offsets. False if two stages do not fit, or there is too much to count.
inline bool lay_out(Tiling& a, const Layer& layer, const Config& c, const Formation& formation,
                    const Slice& slice, const Gpu& gpu) {
  Sizes extent;
  for (int i = 0; i < 3; ++i) extent[i] = formation.teams[i] * formation.team_extent(c, i);
  const std::optional<Box> box = source_box(layer, extent, slice, c.products, gpu);
  if (!box || slice.taps[2] % c.window) return false;
  a.box = *box;
  a.cuts = cuts_of(layer, extent, slice);
  a.box_vectors = a.cuts.bundles * a.box.bundle_pitch;
  a.slice_vectors = a.cuts.terms * 2 * c.channels + c.channels / 4;
  a.targets = layer.target.channels;
  a.channel_tiles = divisor_of(pieces_of(a.targets, c.channels));
  a.aligned = !(layer.target.channels_last ? a.targets % kRun : layer.places[2] % c.products);
  if (layer.target.channels_last && (a.aligned ? c.channels < 16 : c.channels != 16)) return false;

  const double filters = layer.groups * a.channel_tiles.value;
  const double filter_vectors = double(a.cuts.slices.value) * a.slice_vectors;
  if (filters * std::max(layer.batch * tiles_of(a.cuts), filter_vectors) >= kMostCounted) {
    return false;
  }
  a.jobs = filters * layer.batch * tiles_of(a.cuts);

  const int streamed = gpu.stages(0, a.box_vectors + a.slice_vectors);
  const int kept = gpu.stages(filter_vectors, a.box_vectors);
  a.resident = filters == 1 && kept >= 2;
  a.stages = a.resident ? kept : streamed;
  if (a.stages < 2) return false;
  a.first_box = kMostStages;
  a.first_slice = a.box_place(a.stages);
  a.loads = std::max(c.loads_of(a.box), c.least_loads(a.stages));
  return true;
}

inline void place_teams(Tiling& a, const Config& c, const Formation& formation) {
  const auto offset_of = [&, stride = a.cuts.stride](const int* at) {
    return place_in(a.box,
                    {at[0] * stride[0], at[1] * stride[1], at[2] * stride[2] >> a.cuts.gap_bits});
  };
  a.line_at[formation.line_axis] = formation.team_extent(c, formation.line_axis) / kLines;
  a.line_offset = offset_of(a.line_at);
  for (int team = 0; team < c.teams; ++team) {
    unsigned rest = team;
    for (int i = 0; i < 3; ++i) {
      a.team_at[team][i] = take(rest, formation.teams[i]) * formation.team_extent(c, i);
    }
    a.team_offset[team] = offset_of(a.team_at[team]);
  }
}

inline void place_target(Tiling& a, const Layer& layer) {
  const Side& target = layer.target;
  a.channel_stride = target.channels_last ? 1 : volume_of(target.size);
  a.sample_stride = layer.groups * target.channels * volume_of(target.size);
  Offset pitch = target.channels_last ? layer.groups * target.channels : 1;
  for (int i = 2; i >= 0; pitch *= target.size[i--]) {
    a.origin += layer.first_place[i] * pitch;
    a.pitches[i] = layer.place_step[i] * pitch;
  }
}

inline double cost_of(const Tiling& a, const Layer& layer, const Config& c, const Gpu& gpu) {
  cycles::Stage stage;
  stage.products = 1. * a.cuts.terms * c.products * c.teams / layer.gap;
  const bool in_registers = c.window > 1 || !c.wgmma;
  stage.waiting = a.cuts.terms / c.window * (50 * in_registers + (layer.gap > 1) * 36 * c.products);
  stage.bring(a.box);
  if (!a.resident) stage.copy(a.slice_vectors);
  const int steps = a.cuts.slices.value;
  const double stepping = steps * stage.time(c, a.loads, a.slice_place(a.stages, steps), gpu);

  const double bytes = 64. * c.products * c.teams * kWidestAccess / layer.lanes;  // of one channel
  const double written = bytes * std::min(c.channels, a.targets);
  const double read = bytes * volume_of(layer.stride) / layer.gap * a.box.channels;
  const double scatter = layer.target.channels_last ? 1
                         : a.aligned                ? 1 + 2.3 / c.products
                                                    : 3.5 * c.products;
  const double memory = (read / a.channel_tiles.value + written) / 20;
  return pieces_of(a.jobs, gpu.processors) *
         cycles::of_both(stepping + written * scatter / 37 + 110, memory);
}

inline Packing packing_for(const Tiling& a, const Layer& layer, const Config& c, const Problem& p) {
  const Shape strides = p.strides(kWeight);
  const bool upward = p.pass == Pass::BackwardData;
  Packing packing{};
  packing.sources = layer.source.channels;
  packing.own_sources = divisor_of(layer.source.own_channels());
  packing.targets = a.targets;
  packing.spread = a.box.spread;
  packing.channels_last = p.channels_last;
  packing.group_stride = p.weight[0] / p.groups * strides[0];
  packing.target_stride = strides[upward];
  packing.source_stride = strides[!upward];
  for (int i = 0; const int64_t stride : tap_strides_of(p)) {
    packing.first_tap += layer.first_tap[i] * stride;
    packing.tap_strides[i] = layer.tap_step[i] * stride;
    packing.taps[i] = divisor_of(layer.taps[i]);
    ++i;
  }
  packing.terms = a.cuts.terms;
  packing.slice = divisor_of(a.slice_vectors);
  packing.channels = divisor_of(c.channels);
  packing.slices = a.cuts.slices;
  packing.channel_tiles = a.channel_tiles;
  packing.vectors = layer.groups * a.channel_tiles.value * a.cuts.slices.value * a.slice_vectors;
  return packing;
}

inline std::optional<TilePlan> cheapest_plan(const Problem& p, const Layer& layer, const Config& c,
                                             const Gpu& gpu) {
  TilePlan plan{};
  Tiling& a = plan.tiling;
  std::optional<std::pair<Formation, Slice>> best;
  const std::vector<Slice> slices = slices_of(layer, kMostOffsets / c.products);
  for (const Formation& formation : formations_of(layer.places, c.teams)) {
    for (const Slice& slice : slices) {
      if (!lay_out(a, layer, c, formation, slice, gpu)) continue;
      const double cost = cost_of(a, layer, c, gpu);
      if (!best || cost < plan.cost) best = {formation, slice}, plan.cost = cost;
    }
  }
  if (!best) return {};
  const auto& [formation, slice] = *best;
  lay_out(a, layer, c, formation, slice, gpu);
  place_teams(a, c, formation);
  place_target(a, layer);
  place_terms(a.offsets, a.box, layer, slice, c.products);
  plan.packing = packing_for(a, layer, c, p);
  plan.blocks = std::min(a.jobs, gpu.processors);
  plan.shared_bytes = a.slice_place(a.stages, a.cuts.slices.value) * kWidestAccess;
  return plan;
}

// To be run one after another, so they can share a workspace. There are none if this kernel cannot
// run this problem on that GPU.
inline std::vector<TilePlan> plan_tiles(const Problem& p, const Config& c, const Gpu& gpu) {
  if (p.pass == Pass::BackwardFilter || !has_boxes(p)) return {};
  const int in_window = c.window > 1 ? 4 * (c.products + c.window - 1) : 0;
  if (!c.fits(gpu, c.wgmma ? 32 + in_window : 24 + c.channels / 4)) return {};
  if (!std::has_single_bit<unsigned>(c.products) || c.products > 8) return {};
  const Layer down(p);
  if (c.window > 1 && down.stride[2] * down.dilation[2] > 1) return {};
  std::vector<Layer> layers;
  if (p.pass == Pass::Forward) {
    layers.push_back(down);
  } else if (down.stride[2] <= c.products) {
    for (int64_t z = 0; z < std::min(down.stride[0], down.source.size[0]); ++z) {
      for (int64_t y = 0; y < std::min(down.stride[1], down.source.size[1]); ++y) {
        layers.push_back(down.upward({z, y, 0}));
      }
    }
  }
  std::vector<TilePlan> plans;
  for (const Layer& layer : layers) {
    const std::optional<TilePlan> plan = cheapest_plan(p, layer, c, gpu);
    if (!plan) return {};
    plans.push_back(*plan);
  }
  return plans;
}

}  // namespace convscope::tiled
