#include "kernels/common/layouts.h"

#include <numeric>

#include "kernels/common/bias.h"
#include "kernels/common/phased.h"
#include "kernels/common/transpose_kernels.h"
#include "kernels/common/window.h"

namespace convscope {
namespace {

using elements::Transpose;

// These were the best in a sweep on an H100, over the shapes of benchmarks/bandwidth.py. What a
// tile writes must lie in long runs, the more so where their ends share sectors with other tiles'.
constexpr int64_t kTileBytes = 24 << 10, kLargeTileBytes = 32 << 10;
constexpr int64_t kPixelBytesRead = 128, kPixelBytesWritten = 256;
constexpr int64_t kMostTileChannels = 128, kMostTeam = 64, kFewestRunThreads = 32;

thread_local SharedConversion* shared_conversion = nullptr;

int even_piece(int64_t length, int64_t most, int64_t step) {
  return std::min(length, rounded_up(pieces_of(length, pieces_of(length, most)), step));
}

// Short planes leave room for more channels. A side that is only a little too long is taken whole.
void choose_tile(Transpose& t, bool to_channels_last, int64_t item) {
  const int64_t lanes = elements::kWidestAccess / item, line = Transpose::kLineVectors * lanes;
  const int64_t channels = to_channels_last ? t.pitch : rounded_up(t.channels, t.width);
  const int64_t fewest = (to_channels_last ? kPixelBytesWritten : kPixelBytesRead) / item;
  const int64_t wanted =
      std::clamp(kTileBytes / item / int64_t{t.pixels}, fewest, kMostTileChannels);
  const int64_t most = std::min(wanted, kMostTeam * t.width) / (2 * lanes) * (2 * lanes);
  t.tile_channels = 2 * channels <= 3 * most ? channels : even_piece(channels, most, 2 * lanes);
  const bool ragged = !to_channels_last && t.pixels % (2 * lanes);
  const int64_t length = (ragged ? kLargeTileBytes : kTileBytes) / item / t.tile_channels;
  const int64_t room = std::max((length + line / 2) / line, int64_t{1}) * line;
  const bool fits = t.tile_channels * t.pixels * item <= kLargeTileBytes;
  t.tile_pixels =
      fits ? t.pixels : even_piece(t.pixels, room, t.pixels > 8 * room ? line : 2 * lanes);
  t.channel_tiles = divisor_of(pieces_of(channels, t.tile_channels));
  t.pixel_tiles = divisor_of(pieces_of(t.pixels, t.tile_pixels));
}

// `t` has its tensors and sizes.
void transpose(Transpose t, bool to_channels_last, int64_t samples, const at::Tensor& like) {
  const int64_t item = like.itemsize(), lanes = elements::kWidestAccess / item;
  t.width = std::gcd(std::gcd(t.pitch, lanes), alignment_of(t.interleaved) / item);
  choose_tile(t, to_channels_last, item);
  t.teams = divisor_of(t.tile_channels / t.width);
  t.pixels_at_once = elements::kBlockThreads / t.teams.value;
  if (t.pixels_at_once >= 32) t.pixels_at_once &= -16;  // so that each warp fills whole sectors

  const bool whole = t.pixels % lanes == 0 && alignment_of(t.planar) >= elements::kWidestAccess;
  const bool joined = t.pixel_tiles.value == 1;
  t.run_planes = joined ? lanes : 1;
  const int64_t slack = whole ? 0 : lanes - 1;
  const int64_t runs = std::bit_ceil<uint64_t>(pieces_of(t.tile_channels, t.run_planes));
  t.run_threads = divisor_of(std::max<int64_t>(kFewestRunThreads, elements::kBlockThreads / runs));
  // No vector may hold the ends of two runs.
  const int64_t room = t.tile_pixels + slack;
  t.stage_pitch = joined ? t.pixels : room + ((t.pixels - room) & (lanes - 1));
  if (!joined && t.stage_pitch % (2 * lanes) == 0 && t.width < lanes) t.stage_pitch += lanes;
  t.skew = t.stage_pitch % 2 == 0;

  const int64_t blocks = samples * t.channel_tiles.value * t.pixel_tiles.value;
  const int64_t bytes = (t.tile_channels * (t.stage_pitch + 1) + 2 * lanes) * item;
  to_channels_last ? launch_phased(elements::ToChannelsLast{t}, blocks, bytes, like)
                   : launch_phased(elements::ToContiguous{t}, blocks, bytes, like);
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
  const bool adds_bias = bias.defined() && !channels_last;
  const at::Tensor biases =
      adds_bias ? aligned(bias, at::MemoryFormat::Contiguous, elements::kWidestAccess)
                : at::Tensor();
  Transpose t{};
  const at::Tensor &planar = channels_last ? tensor : result,
                   &other = channels_last ? result : tensor;
  t.planar = const_cast<void*>(planar.const_data_ptr());
  t.interleaved = const_cast<void*>(other.const_data_ptr());
  t.bias = adds_bias ? biases.const_data_ptr() : nullptr;
  t.samples = planar.size(0);
  t.channels = planar.size(1);
  t.pixels = tensor.numel() / tensor.size(0) / tensor.size(1);
  t.pitch = other.size(1);
  transpose(t, channels_last, shape[0], tensor);
  if (bias.defined() && !adds_bias) add_bias(result, bias);
  return result;
}

}  // namespace

std::vector<std::string> transpose_sources(DType dtype) {
  return {layout_or_bias_source(elements::ToContiguous::kName, dtype),
          layout_or_bias_source(elements::ToChannelsLast::kName, dtype)};
}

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
