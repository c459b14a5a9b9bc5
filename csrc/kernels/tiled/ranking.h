// The configs that are worth trying on a problem, best first.
#pragma once

#include <tuple>

#include "kernels/tiled/gradient_plan.h"
#include "kernels/tiled/tile_plan.h"

namespace convscope::tiled {

// In the model's cycles, or nothing if this kernel cannot run this problem on that GPU.
inline std::optional<double> cost_of(const Problem& p, const Config& c, const Gpu& gpu) {
  if (const auto plan = plan_gradient(p, c, gpu)) return plan->cost;
  std::optional<double> cost;
  for (const TilePlan& plan : plan_tiles(p, c, gpu)) cost = cost.value_or(0) + plan.cost;
  return cost;
}

// For each number of tiles that the channels could be cut into, the narrowest.
inline std::vector<int> widths_for(const Problem& p) {
  const Layer layer(p);
  const int64_t channels = p.pass == Pass::Forward ? layer.target.channels
                           : p.pass == Pass::BackwardData
                               ? layer.source.channels
                               : layer.target.bundles(layer.lanes) * layer.lanes;
  std::vector<int> widths;
  int narrower = 0;
  for (const int width : {8, 16, 32, 48, 64, 96, 128, 192, 256}) {
    const bool helps = width <= 16 || pieces_of(channels, width) < pieces_of(channels, narrower);
    if (helps && 4 * width >= std::min<int64_t>(channels, 128)) widths.push_back(width);
    narrower = width;
  }
  return widths;
}

// The most taps that a window is worth, among those that divide a row's.
inline int window_for(const Problem& p) {
  int window = 11;
  for (const int64_t taps = Layer(p).taps[2]; taps % window;) --window;
  return window;
}

// There are none for a problem that the kernels decline.
inline std::vector<Config> configs(const Problem& p, const Gpu& gpu) {
  if (!has_boxes(p)) return {};
  std::vector<std::pair<double, Config>> found;
  // Only a shape's best way of loading is listed, so that the first few really differ.
  const auto consider = [&](Config c) {
    std::optional<std::pair<double, Config>> best;
    for (const auto& loading : {std::pair{2, 3}, {2, 2}, {1, 3}, {1, 2}}) {
      std::tie(c.loaders, c.parcels) = loading;
      const std::optional<double> cost = cost_of(p, c, gpu);
      if (cost && (!best || *cost < best->first)) best = {*cost, c};
    }
    if (best) found.push_back(*best);
  };
  const int wgmma = takes_wgmma(p, gpu), window = window_for(p);
  for (const int channels : widths_for(p)) {
    for (int products = 1; products <= 8; ++products) {
      for (int teams = 2; teams <= kMostTeams; ++teams) {
        consider({wgmma, channels, products, teams, 0, 0, 1});
        // Wider products leave the port time to spare.
        if (window > 1 && channels <= 64)
          consider({wgmma, channels, products, teams, 0, 0, window});
      }
    }
  }
  std::ranges::stable_sort(found, {}, &std::pair<double, Config>::first);
  std::vector<Config> ranked;
  for (const auto& [cost, config] : found) ranked.push_back(config);
  return ranked;
}

}  // namespace convscope::tiled
