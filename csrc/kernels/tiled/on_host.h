// Runs a main kernel with no GPU, one thread after another. All the index arithmetic is the
// kernels' own. Only the ring's barriers and the matrix instructions are not.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/tiled/gradient_plan.h"
#include "kernels/tiled/tile_plan.h"

namespace convscope::tiled {

constexpr int kRows = 64;  // of a product

// Exactly as large as the launch asks for, and NaN wherever the current step has not written.
template <class T>
class HostShared {
 public:
  explicit HostShared(int bytes) : vectors_(bytes / kWidestAccess) { spoil(0, vectors_.size()); }

  Vector<T>& operator[](int place) { return vectors_.at(place); }

  void spoil(int place, int vectors) {
    std::memset(static_cast<void*>(&vectors_.at(place)), 0xFF, vectors * kWidestAccess);
  }

  void bring(int place, const Box& box, const Corner& corner, int parcels) {
    for (int number = 0; number < parcels; ++number) {
      Parcel<T> parcel{};
      parcel.fetch(box, corner, number);
      parcel.put(box, corner, number % kWarp, &vectors_.at(place));
    }
  }

 private:
  std::vector<Vector<T>> vectors_;
};

// A block's sums, as [team][product][row][column]. Those that no thread will store are left out.
template <class T>
void add_terms_on_host(const Tiling& a, const Config& c, HostShared<T>& shared,
                       std::vector<Number>& sums, const Tile& tile, int box, int slice) {
  const int columns = a.box.channels_last() ? c.channels : std::min(c.channels, a.targets);
  std::vector<Number> weights;
  for (int i = 0; i < 2 * a.cuts.terms * c.channels; ++i) {
    weights.insert(weights.end(), shared[slice + i].items, shared[slice + i].items + kLanes<T>);
  }
  for (int n = 0; n < c.teams * c.products * kRows; ++n) {
    const int row = n % kRows, product = n / kRows % c.products, team = n / kRows / c.products;
    bool stored = true;
    for (int i = 0; i < 3; ++i) {
      stored &= tile.at[i] + a.team_at[team][i] + row / 8 * a.line_at[i] +
                    (i == 2 ? row % 8 * c.products + product : 0) <
                a.cuts.size[i];
    }
    const int first = box + a.team_offset[team] + row / 8 * a.line_offset + row % 8;
    for (int bundle = 0; bundle < 2 * a.cuts.terms && stored; ++bundle) {
      const int offset = a.offsets[bundle / 2 * c.products + product];
      if (offset == kSkipped) continue;
      Number pixel[kLanes<T>];
      std::ranges::copy(shared[first + offset + bundle % 2 * a.box.bundle_pitch].items, pixel);
      const Number* weight = &weights[bundle * c.channels * kLanes<T>];
      for (Number *sum = &sums[n * c.channels], *end = sum + columns; sum < end; ++sum) {
        for (const Number factor : pixel) *sum += factor * *weight++;
      }
    }
  }
}

// Sixteen columns at a time, so that the config's number need not be a constant here.
template <class T, int kPixels>
void store_on_host(const Tiling& a, const Config& c, const std::vector<Number>& sums,
                   const Tile& tile, int first) {
  for (int n = 0; n < c.teams * kTeam * pieces_of(c.channels, 16); ++n) {
    const int thread = n % kTeam, team = n / kTeam % c.teams, column = n / kTeam / c.teams * 16;
    Sums<T, Number, 16, kPixels> own{};
    for (int k = 0; k < kPixels * std::min(c.channels / 2, 8); ++k) {
      const int product = k % kPixels, i = k / kPixels;
      const int row = (team * kPixels + product) * kRows + row_of(thread, i);
      own.of[product][i] = sums[row * c.channels + column + column_of(thread, i)];
    }
    own.store(a, tile, first + column, std::min(first + c.channels, a.targets), team, thread);
  }
}

template <class T>
void run_on_host(const TilePlan& plan, const Config& c) {
  constexpr std::array stores = {store_on_host<T, 1>, store_on_host<T, 2>, store_on_host<T, 4>,
                                 store_on_host<T, 8>};
  const Tiling& a = plan.tiling;
  for (int block = 0; block < plan.blocks; ++block) {
    HostShared<T> shared(plan.shared_bytes);
    for (int job = block, stage = 0; job < a.jobs; job += plan.blocks) {
      unsigned rest = job;
      const int channel_tile = take(rest, a.channel_tiles);
      const Tile tile = a.cuts.tile_of(rest);
      std::vector<Number> sums(c.teams * c.products * kRows * c.channels);
      for (int step = 0; step < a.cuts.slices.value; ++step, stage = (stage + 1) % a.stages) {
        const int box = a.box_place(stage), slice = a.slice_place(stage, step);
        shared.spoil(box, a.box_vectors);
        shared.bring(box, a.box, a.cuts.corner_of(a.box, tile, step), a.loads * c.parcels * kWarp);
        for (int i = 0; i < a.slice_vectors && (!a.resident || job == block); ++i) {
          shared[slice + i] = a.template slice_of<T>(tile, channel_tile, step)[i];
        }
        const auto biases =
            reinterpret_cast<const float*>(&shared[slice + a.cuts.terms * 2 * c.channels]);
        for (size_t i = 0; i < sums.size() && !step; ++i) {
          sums[i] = run_at<1>(biases + i % c.channels).items[0];
        }
        add_terms_on_host(a, c, shared, sums, tile, box, slice);
      }
      stores[std::countr_zero<unsigned>(c.products)](a, c, sums, tile, channel_tile * c.channels);
    }
  }
}

template <class T>
void add_strip_on_host(const Gradient& a, HostShared<T>& shared, std::vector<Number>& sums,
                       int source, int target, int pixels) {
  std::vector<Number> columns(sums.size() / a.rows);
  for (int pixel = 0; pixel < kStrip; ++pixel) {
    for (size_t i = 0; i < columns.size(); ++i) {
      columns[i] = shared[target + a.target_offset(i / kLanes<T>, pixel % 2) + pixel / 2]
                       .items[i % kLanes<T>];
    }
    Number* sum = sums.data();
    const Number *const first = columns.data(), *const end = first + columns.size();
    for (int row = 0; row < a.rows; ++row) {
      Number factor = 1;
      if (const int bundle = row / kLanes<T>; bundle / 2 < a.cuts.terms) {
        const int place = source + a.source_offset(bundle / 2, bundle % 2, pixel % 2) + pixel / 2;
        factor = pixel < pixels ? Number(shared[place].items[row % kLanes<T>]) : 0;
      }
      for (const Number* column = first; column < end; ++column) *sum++ += factor * *column;
    }
  }
}

template <class T>
void run_on_host(const GradientPlan& plan, const Config& c) {
  const Gradient& a = plan.gradient;
  for (int block = 0; block < plan.blocks; ++block) {
    HostShared<T> shared(plan.shared_bytes);
    const Job job = a.job_of(block);
    std::vector sums(crews_of(a, c), std::vector<Number>(a.rows * c.channels));
    for (int number = job.share, stage = 0; number < a.tiles; number += a.shares) {
      const Tile tile = a.tile_of(job, number);
      const int first = a.stage_place(stage++ % a.stages);
      shared.spoil(first, a.stage_vectors);
      for (int side = 0; side < 2; ++side) {
        const int loads = side ? a.loads - a.source_loads : a.source_loads;
        shared.bring(first + side * a.source_vectors, a.boxes[side], a.corner_of(job, tile, side),
                     loads * c.parcels * kWarp);
      }
      for (size_t crew = 0; crew < sums.size(); ++crew) {
        a.for_each_strip(tile, crew, [&](int source, int target, int pixels) {
          add_strip_on_host(a, shared, sums[crew], first + source, first + target, pixels);
        });
      }
    }
    for (size_t crew = 0; crew < sums.size(); ++crew) {
      std::ranges::copy(sums[crew], a.partial + (crew * plan.blocks + block) * sums[crew].size());
    }
  }
}

}  // namespace convscope::tiled
