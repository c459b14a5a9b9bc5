// Cuts a problem into tiles and bands for the direct route's kernels. The sizes here were the best
// or near it in a sweep on an H200, over depthwise layers and stems in both layouts.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>

#include "core/problem.h"
#include "kernels/common/counting.h"
#include "kernels/common/sources.h"
#include "kernels/direct/direct_kernels.h"

namespace convscope::direct {

// Channels in times channels out, for one group. Past this, tensor cores have enough to work on.
constexpr int64_t kMostChannelPairs = 128;
// With this few on one side, as in a first or last layer, they stay idle for longer.
constexpr int64_t kThinSide = 4, kMostThinPairs = 1024;
constexpr int64_t kLongestStride = 8;
// Positions, tiles and weights are counted in 32 bits. Offsets have 64.
constexpr int64_t kMostCounted = 1 << 29;
// Taps further apart share no source values, so nothing is gained by holding them together.
constexpr int kWidestDilationInBand = 4;
constexpr int kWeightsHeld = 100, kLongestBand = 16, kTallestTile = 14;
constexpr int kShortestStagedRow = 1024, kMostStagedBytes = 8 << 10;  // for one warp
constexpr int kMostHeldToSlide = 205;                                 // of 255 registers
// A kernel for any size is cut as for these sides. It counts on no runs.
constexpr int kTypicalLength = 4095, kTypicalSide = 63;

inline int power_of_two_dividing(int number, int most) { return std::min(number & -number, most); }

// The length of the equal pieces that cover `length` with the least left over, in whole steps.
inline int piece_length(int length, int most, int step) {
  const int steps = ceil_div(length, step);
  return step * ceil_div(steps, ceil_div(steps, std::max(most / step, 1)));
}

inline BandedAxis axis_of(const Problem& p, int i) {
  const bool upward = p.pass == Pass::BackwardData;
  if (i < 0) return {1, 1, 1, 1, 0, 1, upward, 1, 1};
  const int input = p.input[i + 2], output = p.shape(kOutput)[i + 2];
  return {.source = upward ? output : input,
          .target = upward ? input : output,
          .taps = static_cast<int>(p.weight[i + 2]),
          .stride = static_cast<int>(p.stride[i]),
          .padding = static_cast<int>(p.padding[i]),
          .dilation = static_cast<int>(p.dilation[i]),
          .upward = upward,
          .tile = 1,
          .band = 1};
}

inline int phases(const BandedAxis& axis) { return axis.upward ? axis.stride : 1; }

// A band that is not the whole filter is a multiple of `run` if it can be.
inline void choose_band(BandedAxis& axis, int most, int run) {
  if (axis.dilation > kWidestDilationInBand) most = 1;
  const int step = std::lcm(phases(axis), most >= run * phases(axis) ? run : 1);
  axis.band =
      axis.taps <= most ? axis.taps : std::min(axis.taps, piece_length(axis.taps, most, step));
}

inline int choose_width(const TileCuts& plan, bool filter) {
  if (!plan.depthwise()) {
    int width = filter ? 4 : 8;
    while (plan.targets % width) --width;
    return width;
  }
  if (!plan.channels_last) return 1;
  const int taps = plan.rows.taps * plan.columns.taps;
  const bool strided = plan.columns.stride > 1;
  return power_of_two_dividing(plan.groups, strided && taps <= 16 ? 4
                                            : filter && taps > 32 ? 1
                                                                  : 2);
}

// Where threads lie along a row, narrow tiles keep their accesses next to each other.
inline int widest_tile(const TileCuts& plan, int run) {
  const bool tall = !plan.channels_last && plan.rows.target >= 7;
  if (tall) return plan.columns.target <= 8 ? 1 : run == 2 && plan.columns.band <= 8 ? 2 : 4;
  return plan.width > 2 ? 4 : 8;
}

// With `smallest`, tiles and bands are only as large as the strides demand.
inline void cut(TileCuts& plan, const Problem& p, bool any_size, bool smallest) {
  BandedAxis &rows = plan.rows, &columns = plan.columns;
  const auto allowed = [&](int most) { return smallest ? 1 : std::max(most, 1); };
  const auto run_in = [&](const Strides& strides, int length) {
    const int longest =
        strides.column == 1 && !any_size ? elements::kWidestAccess / size_of(p.dtype) : 1;
    return power_of_two_dividing(length, allowed(longest));
  };
  plan.width = allowed(choose_width(plan, p.pass == Pass::BackwardFilter));
  plan.lanes = plan.channels_last ? power_of_two_dividing(plan.channel_tiles(), kWarp) : 1;
  const int source_run = run_in(plan.source_strides(), columns.source);
  const int target_run = run_in(plan.target_strides(), columns.target);

  const int weights = kWeightsHeld / plan.width;
  choose_band(columns, allowed(std::min(weights, kLongestBand)), std::min(source_run, 4));
  choose_band(rows, allowed(weights / columns.band), 1);

  const bool stages = !smallest && !plan.channels_last && p.pass != Pass::BackwardFilter &&
                      rows.target == 1 && phases(rows) == 1 &&
                      columns.target >= kShortestStagedRow &&
                      target_run * size_of(p.dtype) < elements::kWidestAccess / 2;
  const bool light = plan.depthwise() && columns.band <= 8 && size_of(p.dtype) == 2;
  const int widest = stages && light ? 16 : allowed(widest_tile(plan, target_run));
  plan.target_run = std::min(target_run, widest);
  columns.tile = piece_length(columns.target, widest, std::lcm(plan.target_run, phases(columns)));
  const int held = (plan.depthwise() ? 32 : 64) / plan.width / columns.tile;
  const int tallest = plan.rows.taps > 3 ? kTallestTile : kTallestTile / 2 + 1;
  rows.tile = piece_length(rows.target, allowed(std::min(held, tallest)), phases(rows));
  plan.staged = stages && plan.warp_stage() * size_of(p.dtype) <= kMostStagedBytes;
  // Every tile and every band must start on a whole run.
  const int band_step = columns.bands() > 1 ? columns.origin(0, 1) : 0;
  plan.source_run = power_of_two_dividing(columns.origin(1, 0) | band_step, source_run);
}

// The values that a sliding thread holds: the filter, its slots, and two rows of the source.
inline int held_to_slide(const Problem& p, const TileCuts& plan, int tile) {
  const int slots = plan.rows.taps + (p.pass == Pass::BackwardFilter);
  return plan.taps() + slots * tile + 2 * (tile + plan.columns.taps - 1);
}

// Returns false, and leaves the plan alone, where sliding is impossible or slower.
inline bool cut_to_slide(TileCuts& plan, const Problem& p, bool any_size) {
  BandedAxis &layers = plan.layers, &rows = plan.rows, &columns = plan.columns;
  const bool filter = p.pass == Pass::BackwardFilter;
  if (!plan.depthwise() || !plan.channels_last || p.dtype == DType::Float64 || layers.taps > 1 ||
      layers.padding || std::ranges::max(p.stride) > 1 || std::ranges::max(p.dilation) > 1 ||
      rows.padding >= rows.taps || std::min(rows.taps, columns.taps) < 5 ||
      plan.taps() > kLargestBand || (filter && plan.taps() <= 32)) {
    return false;
  }
  int widest = std::min(any_size ? 7 : 16, kLargestTile / rows.taps);
  while (held_to_slide(p, plan, widest) > kMostHeldToSlide) --widest;
  if (widest < 4) return false;
  plan.sliding = plan.width = plan.source_run = plan.target_run = rows.tile = 1;
  plan.lanes = power_of_two_dividing(plan.groups, kWarp);
  columns.tile = piece_length(columns.target, widest, 1);
  rows.band = rows.taps;
  columns.band = columns.taps;
  // With few taps for each byte, a turn is over before memory has answered.
  plan.lead = !filter && plan.taps() < 20 * size_of(p.dtype) ? 3 : 0;
  return true;
}

// Short strips fill the GPU more evenly, but each takes about three rows' time to start.
inline int strip_height(int rows, int blocks_in_strip, int at_once) {
  const auto time = [&](int height) {
    return pieces_of(pieces_of(rows, height) * blocks_in_strip, at_once) * (height + 3);
  };
  int best = rows;
  for (int strips = 2; strips <= rows; strips += 1 + strips / 8) {
    if (const int height = ceil_div(rows, strips); time(height) < time(best)) best = height;
  }
  return best;
}

inline bool fits_a_thread(const TileCuts& plan) {
  const int stretch = plan.columns.last() - plan.first_column() + plan.source_run;
  return plan.tile_size() <= kLargestTile && plan.band_size() <= kLargestBand &&
         stretch <= kLargestStretch / plan.source_width() &&
         plan.rows.last() - plan.rows.first() <= kLargestStretch;
}

inline bool fits_32_bits(const Problem& p) {
  for (int i = 0; i < p.rank; ++i) {
    if (p.input[i + 2] + 2 * p.padding[i] > kMostCounted) return false;
    if (p.dilation[i] > kMostCounted / p.weight[i + 2] / kLongestStride) return false;
  }
  return p.elements(kWeight) <= kMostCounted && p.input[0] <= kMostCounted;
}

inline bool tiles_can_be_counted(const Problem& p, const TileCuts& plan) {
  return p.input[0] * plan.channel_tiles() * plan.tiles_in_sample() < 4 * kMostCounted;
}

inline std::optional<TileCuts> plan_for(const Problem& p, bool any_size = false) {
  const int64_t inputs = p.weight[1], outputs = p.weight[0] / p.groups;
  const int64_t most_pairs =
      std::min(inputs, outputs) <= kThinSide ? kMostThinPairs : kMostChannelPairs;
  if (inputs * outputs > most_pairs || std::ranges::max(p.stride) > kLongestStride ||
      !fits_32_bits(p)) {
    return std::nullopt;
  }
  const bool upward = p.pass == Pass::BackwardData;
  TileCuts plan = {};
  plan.layers = axis_of(p, p.rank - 3);
  plan.rows = axis_of(p, p.rank - 2);
  plan.columns = axis_of(p, p.rank - 1);
  plan.groups = p.groups;
  plan.sources = upward ? outputs : inputs;
  plan.targets = upward ? inputs : outputs;
  plan.channels_last = p.channels_last;
  plan.sums_bias = p.pass == Pass::BackwardFilter && p.has_bias();
  if (!cut_to_slide(plan, p, any_size)) cut(plan, p, any_size, false);
  if (!fits_a_thread(plan)) cut(plan, p, any_size, true);
  plan.whole_rows = !any_size && plan.columns.tiles() == 1 && plan.columns.bands() == 1;
  return fits_a_thread(plan) && tiles_can_be_counted(p, plan) ? std::optional(plan) : std::nullopt;
}

inline Lengths lengths_of(const Problem& p) {
  Lengths lengths = {};
  for (int i = 0; i < 3; ++i) {
    const BandedAxis axis = axis_of(p, p.rank - 3 + i);
    lengths.source[i] = axis.source;
    lengths.target[i] = axis.target;
  }
  return lengths;
}

// A plan as it is compiled. The lengths of its last `free_axes` axes come with each launch.
struct CompiledCuts {
  TileCuts plan;
  int free_axes;
};

inline std::optional<CompiledCuts> program_for(const Problem& p, bool any_size) {
  if (!any_size) {
    const auto plan = plan_for(p);
    return plan ? std::optional(CompiledCuts{*plan, 0}) : std::nullopt;
  }
  if (!fits_32_bits(p)) return std::nullopt;
  const bool line = p.rank == 2 && p.input[2] == 1 && p.weight[2] == 1 && p.padding[0] == 0;
  Problem typical = p;
  typical.input[0] = 1;
  for (int i = line; i < p.rank; ++i) {
    typical.input[i + 2] =
        (p.weight[i + 2] - 1) * p.dilation[i] + (line ? kTypicalLength : kTypicalSide);
  }
  auto plan = plan_for(typical, true);
  const int free_axes = p.rank - line;
  if (!plan || !tiles_can_be_counted(p, with_lengths(*plan, lengths_of(p), free_axes))) {
    return std::nullopt;
  }
  return CompiledCuts{*plan, free_axes};
}

// Left to itself the compiler spends registers on loading early, and too few threads fit.
inline int resident_blocks(const Problem& p, const TileCuts& plan) {
  if (plan.sliding) return held_to_slide(p, plan, plan.columns.tile) > 141 ? 2 : 3;
  const int held = plan.band_size() + plan.tile_size();
  if (p.dtype == DType::Float64 || held > 140) return 2;
  if (p.pass == Pass::BackwardFilter && p.channels_last) return held > 72 ? 2 : 3;
  return held > 80 ? 3 : 4;
}

inline std::string direct_source(const Problem& p, const CompiledCuts& program) {
  const TileCuts& plan = program.plan;
  std::string head = "#define CONVSCOPE_PLAN {";
  for (int number : std::bit_cast<std::array<int, sizeof plan / sizeof(int)>>(plan)) {
    head += std::to_string(number) + ',';
  }
  head += "}\n#define CONVSCOPE_BLOCKS " + std::to_string(resident_blocks(p, plan)) + '\n';
  head += "#define CONVSCOPE_FREE_AXES " + std::to_string(program.free_axes) + '\n';
  if (p.pass == Pass::BackwardFilter) head += "#define CONVSCOPE_BACKWARD_FILTER\n";
  return head + element_source(p.dtype) +
#include "cut_kernels_source.inc"
#include "sliding_kernels_source.inc"
// This uses those two, and must not be sorted among them.
#include "direct_kernels_source.inc"
      ;
}

}  // namespace convscope::direct
