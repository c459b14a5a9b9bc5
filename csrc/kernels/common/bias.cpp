#include "kernels/common/bias.h"

#include <numeric>

#include "kernels/common/bias_kernels.h"
#include "kernels/common/phased.h"

namespace convscope {
namespace {

using elements::kBlockThreads;
using elements::kWidestAccess;

// Enough to fill a large GPU. They are constants, so that a sum has the same order on every GPU.
constexpr int64_t kPlaneBlocks = 4096, kColumnBlocks = 512;
// The last kernel joins a few channels in a block, where that leaves this many blocks.
constexpr unsigned kFinishBlocks = 64, kMostFinishChannels = 4;
static_assert(kMostFinishChannels <= elements::kMostTotals);
// Wider blocks would leave more partial sums than the last kernel reads in a moment.
constexpr int64_t kMostBlockVectors = 32;
// Short planes are read faster as columns of whole samples, where a column has enough to add up.
constexpr int64_t kLongestShortPlane = 1024, kFewestRows = 64;

int64_t plane_of(const at::Tensor& tensor) {
  return tensor.is_contiguous() ? tensor.numel() / tensor.size(0) / tensor.size(1) : 1;
}

// Each returns the partial sums.

at::Tensor sum_planes(const at::Tensor& t) {
  const int64_t lanes = kWidestAccess / t.itemsize(), channels = t.size(1), plane = plane_of(t);
  const bool whole = plane % lanes == 0 && alignment_of(t.const_data_ptr()) >= kWidestAccess;
  const int64_t vectors = pieces_of(plane + (whole ? 0 : lanes - 1), lanes);
  const int64_t parts =
      std::min(pieces_of(kPlaneBlocks, channels),
               pieces_of(t.size(0) * vectors, kBlockThreads * elements::kVectorsInFlight));
  const at::Tensor partial = scratch_bytes(parts * channels * number_bytes(t), t.device());
  launch_phased(elements::SumPlanes{t.const_data_ptr(), partial.data_ptr(), t.size(0), plane,
                                    vectors, unsigned(channels), unsigned(parts)},
                parts * channels, kBlockThreads * number_bytes(t), t);
  return partial;
}

int64_t row_length(const at::Tensor& t) {
  return std::lcm<int64_t>(t.size(1) * plane_of(t), kWidestAccess / t.itemsize());
}

bool suits_columns(const at::Tensor& t) {
  return plane_of(t) == 1 ||
         (plane_of(t) <= kLongestShortPlane && t.numel() >= kFewestRows * row_length(t) &&
          alignment_of(t.const_data_ptr()) >= kWidestAccess);
}

at::Tensor sum_columns(const at::Tensor& t) {
  const int64_t lanes = kWidestAccess / t.itemsize(), pitch = row_length(t);
  const int64_t row_vectors = pitch / lanes, in_row = pieces_of(row_vectors, kMostBlockVectors);
  const int64_t block_vectors = pieces_of(row_vectors, in_row);
  const int64_t rows = kBlockThreads / block_vectors * elements::kVectorsInFlight;
  const int64_t parts =
      std::clamp<int64_t>(kColumnBlocks / in_row, 1, pieces_of(t.numel(), rows * pitch));
  const at::Tensor partial = scratch_bytes(parts * pitch * number_bytes(t), t.device());
  launch_phased(
      elements::SumColumns{t.const_data_ptr(), partial.data_ptr(), t.numel(), unsigned(row_vectors),
                           unsigned(block_vectors), unsigned(in_row), unsigned(parts)},
      parts * in_row, kBlockThreads * lanes * number_bytes(t), t);
  return partial;
}

void finish_sums(const at::Tensor& partial, int64_t run, const at::Tensor& result) {
  using elements::FinishSums;
  const unsigned channels = result.numel();
  const unsigned terms = partial.nbytes() / number_bytes(result) / channels;
  const unsigned at_once = kBlockThreads * FinishSums::kTermsInFlight / terms;
  const unsigned joined = std::min({at_once, channels / kFinishBlocks, kMostFinishChannels});
  const int log = std::bit_width(joined / 2);  // rounded down
  launch_phased(FinishSums{partial.const_data_ptr(), result.data_ptr(), channels, terms,
                           divisor_of(run), log},
                pieces_of(channels, 1 << log), kBlockThreads * number_bytes(result), result);
}

}  // namespace

void add_bias(const at::Tensor& tensor, const at::Tensor& bias) {
  const at::Tensor terms = aligned(bias, at::MemoryFormat::Contiguous, kWidestAccess);
  const int64_t block_bytes = elements::AddBias::kVectorsHeld * kBlockThreads * kWidestAccess;
  launch_phased(elements::AddBias{tensor.data_ptr(), terms.const_data_ptr(), tensor.numel(),
                                  plane_of(tensor), unsigned(tensor.size(1))},
                pieces_of(tensor.nbytes(), block_bytes), 0, tensor);
}

void sum_for_bias(const at::Tensor& t, const at::Tensor& result) {
  if (suits_columns(t)) return finish_sums(sum_columns(t), plane_of(t), result);
  finish_sums(sum_planes(t), 1, result);
}

std::vector<std::string> bias_sources(const Problem& p) {
  using namespace elements;
  const auto source = [&](const char* name) { return layout_or_bias_source(name, p.dtype); };
  if (!p.has_bias()) return {};
  if (p.result() != kWeight) return {source(AddBias::kName)};
  return {source(SumPlanes::kName), source(SumColumns::kName), source(FinishSums::kName)};
}

}  // namespace convscope
