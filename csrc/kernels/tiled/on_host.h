// Runs a plan with no GPU, one thread after another. All the index arithmetic is the kernels' own.
// Only the ring's barriers and the matrix instructions are not.
#pragma once

#include <cstring>
#include <vector>

#include "kernels/tiled/gradient_plan.h"
#include "kernels/tiled/tile_plan.h"

namespace convscope::tiled {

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

// One column of one team's product, summed over a step's terms.
template <class T>
Number terms_on_host(const Tiling& a, const Config& c, HostShared<T>& shared, int row, int product,
                     int column) {
  Number sum = 0;
  for (int bundle = 0; bundle < 2 * a.cuts.terms; ++bundle) {
    const int offset = a.offsets[bundle / 2 * c.products + product];
    if (offset == kSkipped) continue;
    const Vector<T>& pixel = shared[row + offset + bundle % 2 * a.box.bundle_pitch];
    const Vector<T>& weights = shared[column + bundle * c.channels];
    for (int i = 0; i < kLanes<T>; ++i) sum += Number(pixel.items[i]) * Number(weights.items[i]);
  }
  return sum;
}

template <class T, int kPixels>
void run_tiles_on_host(const TilePlan& plan, const Config& c, int block) {
  // Sixteen columns at a time, so that the config's number need not be a constant here.
  using Part = Sums<T, Number, 16, kPixels>;
  const Tiling& a = plan.tiling;
  const int threads = c.teams * kTeam, parts = pieces_of(c.channels, 16);
  HostShared<T> shared(plan.shared_bytes);
  for (int job = block, stage = 0; job < a.jobs; job += plan.blocks) {
    unsigned rest = job;
    const int channel_tile = take(rest, a.channel_tiles);
    const Tile tile = a.cuts.tile_of(rest);
    std::vector<Part> sums(threads * parts);
    for (int step = 0; step < a.cuts.slices.value; ++step, stage = (stage + 1) % a.stages) {
      const int box = a.box_place(stage), slice = a.slice_place(stage, step);
      shared.spoil(box, a.box_vectors);
      shared.bring(box, a.box, a.cuts.corner_of(a.box, tile, step), a.loads * c.parcels * kWarp);
      for (int i = 0; i < a.slice_vectors && (!a.resident || job == block); ++i) {
        shared[slice + i] = a.template slice_of<T>(tile, channel_tile, step)[i];
      }
      const auto biases =
          reinterpret_cast<const float*>(&shared[slice + a.cuts.terms * 2 * c.channels]);
      for (int n = 0; n < threads * c.channels / 2 * kPixels; ++n) {
        const int thread = n % threads, product = n / threads % kPixels, i = n / threads / kPixels;
        const int row = row_of(thread, i), column = column_of(thread, i);
        const int place = a.team_offset[thread / kTeam] + row / 8 * a.line_offset + row % 8;
        sums[i / Part::kEach * threads + thread].of[product][i % Part::kEach] +=
            (step ? 0 : biases[column]) +
            terms_on_host(a, c, shared, box + place, product, slice + column);
      }
    }
    const int first = channel_tile * c.channels, end = std::min(first + c.channels, a.targets);
    for (int k = 0; k < threads * parts; ++k) {
      sums[k].store(a, tile, first + k / threads * 16, end, k % threads / kTeam, k % threads);
    }
  }
}

template <class T, class Kernel>
void run_each_thread(const Kernel& kernel, int blocks) {
  for (int i = 0; i < blocks * kBlockThreads; ++i) {
    kernel.template step<T>(0, i / kBlockThreads, i % kBlockThreads, nullptr);
  }
}

template <class T>
void run_on_host(const TilePlan& plan, const Config& c) {
  run_each_thread<T>(plan.packing, plan.packing_blocks());
  constexpr std::array runs = {run_tiles_on_host<T, 1>, run_tiles_on_host<T, 2>,
                               run_tiles_on_host<T, 4>, run_tiles_on_host<T, 8>};
  for (int block = 0; block < plan.blocks; ++block)
    runs[std::countr_zero<unsigned>(c.products)](plan, c, block);
}

template <class T>
void add_strip_on_host(const Gradient& a, HostShared<T>& shared, std::vector<Number>& sums,
                       int source, int target, int pixels) {
  const int channels = sums.size() / a.rows;
  for (size_t i = 0; i < sums.size() * kStrip; ++i) {
    const int pixel = i % kStrip, column = i / kStrip % channels, row = i / kStrip / channels;
    Number factor = 1;
    if (row / 16 < a.cuts.terms) {
      const int place = source + a.source_offset(row / 16, row / 8 % 2, pixel % 2) + pixel / 2;
      factor = pixel < pixels ? Number(shared[place].items[row % 8]) : 0;
    }
    const int place = target + a.target_offset(column / 8, pixel % 2) + pixel / 2;
    sums[i / kStrip] += factor * Number(shared[place].items[column % 8]);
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
  run_each_thread<T>(plan.total, plan.total_blocks());
}

}  // namespace convscope::tiled
