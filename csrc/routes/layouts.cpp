#include "routes/layouts.h"

#include "routes/bias.h"
#include "routes/phased.h"
#include "routes/transpose_kernels.h"
#include "routes/window.h"

namespace convscope {
namespace {

using elements::Transpose;

constexpr int64_t kTileVectors = 1024;
// The shorter side is taken whole up to the first, and otherwise in pieces of up to the second.
constexpr int64_t kLongestWholeSide = 96, kShorterSide = 64;
// Along the longer side, in vectors: whole cache lines, and at least two of them.
constexpr int64_t kLineVectors = 8, kFewestVectors = 16;

thread_local SharedConversion* shared_conversion = nullptr;

int even_piece(int64_t length, int64_t most, int64_t step) {
  return length <= most ? length : rounded_up(pieces_of(length, pieces_of(length, most)), step);
}

void choose_tile(Transpose& t, int64_t lanes) {
  const bool rows_first = t.target_pitch < t.columns;
  const auto [shorter, longer] = std::minmax(t.target_pitch, t.columns);
  const int first = shorter <= kLongestWholeSide ? shorter : even_piece(shorter, kShorterSide, 16);
  const int64_t staged = rows_first ? first : std::min<int64_t>(t.source_pitch, first + lanes);
  const int64_t vectors = kTileVectors / (t.source_pitch == t.columns ? first : staged);
  const int second = even_piece(
      longer, std::max(vectors / kLineVectors * kLineVectors, kFewestVectors) * lanes, 2 * lanes);
  t.tile_rows = rows_first ? first : second;
  t.tile_columns = rows_first ? second : first;
  t.row_tiles = pieces_of(t.target_pitch, t.tile_rows);
  t.column_tiles = pieces_of(t.columns, t.tile_columns);
}

// `t` has its tensors and sizes.
void transpose(Transpose t, int64_t target_samples, const at::Tensor& like) {
  const int64_t lanes = elements::kWidestAccess / like.itemsize();
  choose_tile(t, lanes);
  const bool source_whole =
      t.source_pitch % lanes == 0 && alignment_of(t.source) >= elements::kWidestAccess;
  const bool target_whole = t.target_pitch % lanes == 0;
  t.source_joined = !source_whole && t.column_tiles == 1 && t.source_pitch < t.columns + lanes;
  t.target_joined = !target_whole && t.row_tiles == 1 && t.target_pitch <= kLongestWholeSide;
  const auto vectors = [&](int64_t length, bool whole) {
    return divisor_of(pieces_of(length + (whole ? 0 : lanes - 1), lanes));
  };
  t.source_vectors =
      vectors(t.source_joined ? t.tile_rows * t.source_pitch : t.tile_columns, source_whole);
  t.target_vectors =
      vectors(t.target_joined ? t.tile_columns * t.target_pitch : t.tile_rows, target_whole);
  t.joined_pitch = divisor_of(t.target_joined ? t.target_pitch : 1);

  // No vector may hold the ends of two rows.
  const int64_t room = t.tile_columns + (source_whole ? 0 : lanes - 1);
  t.stage_pitch = t.source_joined ? t.source_pitch : room + ((t.source_pitch - room) & (lanes - 1));
  t.skew = !t.source_joined && t.stage_pitch % 2 == 0;
  const int64_t staged = t.tile_rows * (t.stage_pitch + t.skew) + 2 * lanes;
  launch_phased(t, target_samples * t.row_tiles * t.column_tiles, staged * like.itemsize(), like);
}

bool is_in(const at::Tensor& tensor, bool channels_last) {
  return tensor.is_contiguous(memory_format(tensor.dim(), channels_last));
}

// Channels are added on the way to channels-last, and dropped on the way back.
bool can_transpose(const at::Tensor& tensor, bool channels_last, at::IntArrayRef shape) {
  return is_in(tensor, !channels_last) &&
         (channels_last ? shape[1] >= tensor.size(1) : shape[1] <= tensor.size(1));
}

at::Tensor transposed(const at::Tensor& tensor, bool channels_last, at::IntArrayRef shape,
                      const at::Tensor& bias) {
  at::Tensor result = uninitialised(shape, tensor.options(), channels_last);
  const int64_t channels = tensor.size(1), pixels = tensor.numel() / tensor.size(0) / channels;
  const bool adds_bias = bias.defined() && !channels_last;
  const at::Tensor biases = adds_bias ? bias.contiguous() : at::Tensor();
  Transpose t{};
  t.source = tensor.const_data_ptr();
  t.bias = adds_bias ? biases.const_data_ptr() : nullptr;
  t.target = result.mutable_data_ptr();
  t.samples = tensor.size(0);
  t.rows = channels_last ? channels : pixels;
  t.columns = channels_last ? pixels : shape[1];
  t.source_pitch = channels_last ? pixels : channels;
  t.target_pitch = channels_last ? shape[1] : pixels;
  transpose(t, shape[0], tensor);
  if (bias.defined() && !adds_bias) add_bias(result, bias);
  return result;
}

}  // namespace

SharedConversion::SharedConversion(const at::Tensor& tensor)
    : tensor_(tensor), outer_(std::exchange(shared_conversion, this)) {}

SharedConversion::~SharedConversion() { shared_conversion = outer_; }

at::Tensor* SharedConversion::copy_of(const at::Tensor& tensor) {
  if (!shared_conversion) return nullptr;
  const at::Tensor& own = shared_conversion->tensor_;
  if (tensor.const_data_ptr() != own.const_data_ptr()) return nullptr;
  const at::Tensor lifted = own.dim() == 3 ? own.unsqueeze(2) : own;
  const bool same = tensor.sizes() == lifted.sizes() && tensor.strides() == lifted.strides();
  return same ? &shared_conversion->copy_ : nullptr;
}

at::Tensor laid_out(const at::Tensor& tensor, bool channels_last, at::IntArrayRef shape,
                    const at::Tensor& bias) {
  const bool is_ready = tensor.sizes() == shape && is_in(tensor, channels_last);
  at::Tensor* const kept = is_ready || bias.defined() ? nullptr : SharedConversion::copy_of(tensor);
  if (kept && kept->defined() && kept->sizes() == shape && is_in(*kept, channels_last))
    return *kept;
  if (kept) kept->reset();

  at::Tensor result;
  if (!is_ready && can_transpose(tensor, channels_last, shape)) {
    result = transposed(tensor, channels_last, shape, bias);
  } else {
    result = is_ready ? tensor : window(tensor, {{0, 0, shape[0]}, {1, 0, shape[1]}});
    result = aligned(result, memory_format(shape.size(), channels_last), elements::kWidestAccess);
    if (bias.defined()) add_bias(result, bias);
  }
  if (kept) *kept = result;
  return result;
}

}  // namespace convscope
