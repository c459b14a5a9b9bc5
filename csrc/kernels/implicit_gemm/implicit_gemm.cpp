// Our own tensor-core kernel. cuDNN's are mostly faster, but need a plan for each size, and
// building one takes longer than a small convolution does.
#include <numeric>

#include "kernels/common/layouts.h"
#include "kernels/common/phased.h"
#include "kernels/common/route.h"
#include "kernels/implicit_gemm/implicit_gemm_kernels.h"
#include "kernels/implicit_gemm/source.h"

namespace convscope::implicit_gemm {

constexpr int64_t kMostCounted = 1 << 29;
constexpr int64_t kBlocksToFillAGpu = 200;

struct Channels {
  int64_t sources, targets;  // of one group; the sources filled up to whole vectors
};

Channels channels_of(const Problem& p) {
  const int64_t inputs = p.weight[1], outputs = p.weight[0] / p.groups;
  const bool upward = p.pass == Pass::BackwardData;
  return {rounded_up(upward ? outputs : inputs, kWidestAccess / size_of(p.dtype)),
          upward ? inputs : outputs};
}

bool applies(const Problem& p) {
  if (p.pass == Pass::BackwardFilter || p.dtype == DType::Float64) return false;
  const auto [sources, targets] = channels_of(p);
  if (p.groups > 1 && sources * targets * p.groups != p.weight[0] * p.weight[1]) return false;
  // The kernel's positions are 32-bit.
  double taps = 1, pixels = p.input[0], phases = 1;
  for (int i = 0; i < p.rank; ++i) {
    const double span = double(p.weight[i + 2] + kStepVectors + p.stride[i]) * p.dilation[i];
    if (p.input[i + 2] + 2 * p.padding[i] + span * p.stride[i] > kMostCounted) return false;
    taps *= p.weight[i + 2];
    pixels *= p.input[i + 2] + 2 * p.padding[i];
    phases *= p.stride[i];
  }
  const double vectors = sources * size_of(p.dtype) / kWidestAccess;
  return 2 * taps * std::max(vectors, phases) < kMostCounted &&
         (pixels / 64 + phases) * p.groups * pieces_of(targets, 32) < kMostCounted &&
         pixels < 2 * kMostCounted && p.groups * std::max(sources, targets) < kMostCounted;
}

PhasedAxis axis_of(const Problem& p, const Shape& output, int i) {
  if (i < 0) return {1, 1, 1, 1, 0, 1, 1, 1, 1, divisor_of(1)};
  const bool upward = p.pass == Pass::BackwardData;
  const int taps = p.weight[i + 2], stride = p.stride[i], dilation = p.dilation[i];
  const int source = upward ? output[i + 2] : p.input[i + 2];
  const int target = upward ? p.input[i + 2] : output[i + 2];
  const int phases = upward ? stride : 1, tap_step = phases / std::gcd(phases, dilation);
  return {source,
          target,
          taps,
          stride,
          static_cast<int>(p.padding[i]),
          dilation,
          phases,
          static_cast<int>(pieces_of(target, phases)),
          tap_step,
          divisor_of(pieces_of(taps, tap_step))};
}

// With the source's channels last. Sets the strides of its other axes.
at::Tensor arranged_filter(const Problem& p, const at::Tensor& weight, GemmArguments& a) {
  const auto [sources, targets] = channels_of(p);
  const int64_t taps = p.weight[2] * p.weight[3] * p.weight[4];
  const bool taps_first = a.upward && p.channels_last;
  a.group_stride = targets * taps * sources;
  a.target_stride = taps_first ? sources : taps * sources;
  a.tap_stride = taps_first ? targets * sources : sources;
  Shape shape =
      a.upward ? Shape{p.groups, p.weight[0] / p.groups, targets * taps, 1} : p.shape(kWeight);
  const at::Tensor filter =
      a.upward ? packed(weight, p.channels_last).as_strided(shape, packed_strides(shape, false))
               : weight;
  shape[1] = sources;
  return laid_out(filter, true, shape);
}

template <class T, int kPixels, int kChannels>
void run_on_host(const GemmArguments& a, unsigned blocks) {
  using Self = TileThread<T, kPixels, kChannels>;
  std::vector<Vector<T>> shared(Self::kSharedBytes / kWidestAccess + 1);
  for (unsigned block = 0; block < blocks; ++block) {
    std::vector<Self> threads;
    for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(a, block, thread);
    std::vector<Number> sums(kPixels * kChannels), rows((kPixels + kChannels) * kLanes<T>);
    for (int step = 0; step < a.steps; ++step) {
      for (const Self& each : threads) each.load(step, shared.data());
      for (int vector = 0; vector < kStepVectors; ++vector) {
        for (size_t i = 0; i < rows.size(); ++i) {
          rows[i] = shared[staged_at(i / kLanes<T>, vector)].items[i % kLanes<T>];
        }
        for (size_t i = 0; i < sums.size(); ++i) {
          const Number* const pixel = &rows[i / kChannels * kLanes<T>];
          const Number* const weights = &rows[(kPixels + i % kChannels) * kLanes<T>];
          sums[i] = std::inner_product(pixel, pixel + kLanes<T>, weights, sums[i]);
        }
      }
    }
    for (size_t i = 0; i < sums.size(); ++i) {
      Self::tile_in(shared.data())[i / kChannels * Self::kPitch + i % kChannels] =
          T(sums[i] + threads[0].bias_of(i % kChannels));
    }
    for (const Self& each : threads) each.locate(shared.data());
    for (const Self& each : threads) each.store(shared.data());
  }
}

int64_t blocks_of(const GemmArguments& a, int pixels, int channels) {
  return pieces_of(a.pixels, pixels) * pieces_of(a.targets, channels) * a.groups *
         a.axes[0].phases * a.axes[1].phases * a.axes[2].phases;
}

template <int kPixels, int kChannels>
void launch(const char* name, GemmArguments a, const at::Tensor& like) {
  a.pixel_tiles = pieces_of(a.pixels, kPixels);
  a.channel_tiles = pieces_of(a.targets, kChannels);
  const unsigned blocks = blocks_of(a, kPixels, kChannels);
  with_host_type(like, [&]<class T>(T) {
    if (!like.is_cuda()) return run_on_host<T, kPixels, kChannels>(a, blocks);
    typed_kernel(implicit_gemm_source, name, like)
        .with_shared(TileThread<T, kPixels, kChannels>::kSharedBytes)(
            blocks, kThreads, c10::cuda::getCurrentCUDAStream(like.get_device()).stream(), a);
  });
}

// The order of each sum is the same in every tile. The tile is no parameter of the id, since one
// id must serve every size of a layer, and the best tile changes with the size.
void launch_in_best_tile(const GemmArguments& a, const at::Tensor& like) {
  if (a.targets <= 32) return launch<128, 32>(kNarrowKernel, a, like);
  const bool wide = like.itemsize() == 2 && pieces_of(a.targets, 64) % 2 == 0;
  if (wide && blocks_of(a, 128, 128) >= kBlocksToFillAGpu) {
    return launch<128, 128>(kLargeKernel, a, like);
  }
  if (blocks_of(a, 128, 64) >= kBlocksToFillAGpu) {
    return launch<128, 64>(kMediumKernel, a, like);
  }
  launch<64, 64>(kSmallKernel, a, like);
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm*) {
  const auto [sources, targets] = channels_of(p);
  const Shape output = p.shape(kOutput);
  GemmArguments a{};
  a.upward = p.pass == Pass::BackwardData;
  Shape shape = a.upward ? output : p.shape(kInput);
  shape[1] = sources * p.groups;
  const at::Tensor source = laid_out(t[a.upward ? kOutput : kInput], true, shape);
  const at::Tensor filter = arranged_filter(p, t[kWeight], a);
  const at::Tensor bias = t[kBias].defined() ? t[kBias].contiguous() : at::Tensor();
  at::Tensor result = empty_for(p, p.result(), source.options());
  a.source = source.const_data_ptr();
  a.filter = filter.const_data_ptr();
  a.bias = bias.defined() ? bias.const_data_ptr() : nullptr;
  a.target = result.mutable_data_ptr();
  a.target_channels_last = p.channels_last;
  a.groups = p.groups;
  a.targets = targets;
  a.vectors = divisor_of(sources * size_of(p.dtype) / kWidestAccess);
  a.pixels = p.input[0];
  int64_t vectors = a.vectors.value;
  for (int i = 0; i < 3; ++i) {
    a.axes[i] = axis_of(p, output, p.rank - 3 + i);
    a.pixels *= a.axes[i].places;
    vectors *= a.axes[i].phase_taps.value;
  }
  a.steps = pieces_of(vectors, kStepVectors);
  launch_in_best_tile(a, result);
  return result;
}

Sources tile_sources(const Problem& p, const Parameters&) {
  Sources all = transpose_sources(p.dtype);
  if (p.dtype != DType::Float32) all.push_back(implicit_gemm_source(kLargeKernel, p.dtype));
  for (const char* name : {kMediumKernel, kNarrowKernel, kSmallKernel}) {
    all.push_back(implicit_gemm_source(name, p.dtype));
  }
  return all;
}

Route route() {
  return {.needs = "forward or backward_data, not float64, and groups whose channels fill 16 bytes",
          .adds_bias = true,
          .first_architecture = 80,
          .notes = [](const Problem&) { return kTensorCore; },
          .applies = applies,
          .run = run,
          .sources = tile_sources};
}

}  // namespace convscope::implicit_gemm
