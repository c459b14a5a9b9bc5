#include "check/fingerprint.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "core/rounding.h"

namespace convscope {
namespace {

// An axis of a tensor's units, with its steps in memory and in the row-major list.
struct UnitAxis {
  int64_t size, bytes, places;
};

// In the order of memory, and joined wherever that is the list's order too.
std::vector<UnitAxis> unit_axes(const kernels::Tensor& t, int64_t element_bytes,
                                int64_t unit_bytes) {
  int64_t places = element_bytes / unit_bytes;
  std::vector<UnitAxis> axes = {{places, unit_bytes, 1}};
  for (int d = 4; d >= 0; places *= t.size[d--]) {
    axes.push_back({t.size[d], t.stride[d] * element_bytes, places});
  }
  std::erase_if(axes, [](const UnitAxis& axis) { return axis.size == 1; });
  // One that only repeats comes last, so that the rest may be read in chunks.
  std::ranges::stable_sort(axes, {}, [](const UnitAxis& axis) { return axis.bytes - uint64_t{1}; });
  std::vector<UnitAxis> joined;
  for (const UnitAxis& axis : axes) {
    UnitAxis* const inner = joined.empty() ? nullptr : &joined.back();
    if (inner && axis.bytes == inner->size * inner->bytes &&
        axis.places == inner->size * inner->places) {
      inner->size *= axis.size;
    } else {
      joined.push_back(axis);
    }
  }
  if (joined.empty()) joined.push_back({1, unit_bytes, 1});
  return joined;
}

std::optional<kernels::Walk> walk_over(const kernels::Tensor& t, int dtype) {
  constexpr int64_t kChunk = sizeof(kernels::Chunk);
  const int64_t unit_bytes = std::min(kernels::bytes_of(dtype), 4), in_chunk = kChunk / unit_bytes;
  std::vector<UnitAxis> axes = unit_axes(t, kernels::bytes_of(dtype), unit_bytes);
  UnitAxis& inner = axes.front();
  kernels::Walk walk{};
  walk.data = static_cast<const char*>(t.array.data);
  walk.in_chunks = inner.bytes == unit_bytes && inner.size % in_chunk == 0 &&
                   reinterpret_cast<uintptr_t>(walk.data) % kChunk == 0 &&
                   std::all_of(axes.begin() + 1, axes.end(),
                               [](const UnitAxis& axis) { return axis.bytes % kChunk == 0; });
  if (walk.in_chunks) {
    walk.key_step_in_chunk = static_cast<unsigned>(inner.places) * kernels::kKeyStep;
    inner = {inner.size / in_chunk, kChunk, inner.places * in_chunk};
  }
  int64_t reads = 1;
  UnitAxis before = {0, 0, 0};
  for (const UnitAxis& axis : axes) {
    reads *= axis.size;
    if (reads > INT32_MAX) return std::nullopt;
    // Laps of a single chunk are the reads themselves, and 1 has no reciprocal.
    kernels::WalkAxis& lap = walk.axes[before.size == 1 ? 0 : walk.rank++];
    lap.bytes += axis.bytes - before.size * before.bytes;
    lap.key += static_cast<unsigned>(axis.places - before.size * before.places) * kernels::kKeyStep;
    if (before.size > 1) {
      lap.shift = std::bit_width(static_cast<uint64_t>(before.size - 1)) - 1;
      lap.reciprocal = pieces_of(int64_t{1} << (32 + lap.shift), before.size);
    }
    before = axis;
  }
  walk.reads = reads;
  return walk;
}

}  // namespace

std::optional<kernels::Fingerprinting> plan_fingerprints(
    const std::array<kernels::Tensor, kernels::kTensors>& tensors, int dtype) {
  kernels::Fingerprinting plan{};
  plan.dtype = dtype;
  kernels::Index blocks = 0;
  for (int i = 0; i < kernels::kTensors; ++i) {
    if (tensors[i].array.count) {
      const auto walk = walk_over(tensors[i], dtype);
      if (!walk) return std::nullopt;
      plan.walks[i] = *walk;
      blocks += pieces_of(walk->reads, kernels::kReadsInBlock);
    }
    plan.end[i] = blocks;
  }
  return plan;
}

void take_fingerprints_on_host(const kernels::Fingerprinting& plan) {
  for (kernels::Index block = 0; block < plan.end[kernels::kTensors - 1]; ++block) {
    const int which = kernels::tensor_of_block(plan, block);
    for (int thread = 0; thread < kernels::kLiveCheckThreads; ++thread) {
      plan.marks->fingerprints[which] += kernels::print_of_share(plan, which, block, thread);
    }
  }
}

}  // namespace convscope
