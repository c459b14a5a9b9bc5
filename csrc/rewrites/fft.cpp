// A product of spectra, for large filters. Half types are transformed in float32.
#include <ATen/Context.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/fft_irfftn.h>
#include <ATen/ops/fft_rfftn.h>
#include <ATen/ops/zeros.h>

#include "kernels/common/route.h"

namespace convscope::fft {

constexpr int64_t kFewestTaps = 32;
// The filters are padded to the image's size, and soon outgrow everything else.
constexpr double kMostFilterElements = 1 << 27, kMostImageElements = 1u << 31;

// Long enough that nothing wraps round, with only the small factors that cuFFT is quick at.
Shape lengths(const Problem& p) {
  const auto is_smooth = [](int64_t n) {
    for (int64_t factor : {2, 3, 5, 7}) {
      while (n % factor == 0) n /= factor;
    }
    return n == 1;
  };
  Shape result;
  for (int i = 0; i < p.rank; ++i) {
    int64_t length = p.input[i + 2] + 2 * p.padding[i];
    while (length > 1 && length < kMostImageElements && (length % 2 || !is_smooth(length)))
      ++length;
    result.push_back(length);
  }
  return result;
}

bool applies(const Problem& p) {
  double area = 1;
  for (int64_t length : lengths(p)) area *= length;
  return p.elements(kWeight) / p.weight[0] / p.weight[1] >= kFewestTaps &&
         area * p.weight[0] * p.weight[1] <= kMostFilterElements &&
         area * p.input[0] * std::max(p.input[1], p.weight[0]) <= kMostImageElements;
}

// Where this role's elements lie on the padded grid.
at::Tensor on_grid(const Problem& p, Role role, at::Tensor grid) {
  const Shape shape = p.shape(role);
  for (int i = 0; i < p.rank; ++i) {
    const int64_t start = role == kInput ? p.padding[i] : 0;
    const int64_t step = role == kInput ? 1 : role == kWeight ? p.dilation[i] : p.stride[i];
    grid = grid.slice(i + 2, start, start + (shape[i + 2] - 1) * step + 1, step);
  }
  return grid;
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm*) {
  const Shape sizes = lengths(p), axes = p.rank == 2 ? Shape{2, 3} : Shape{2, 3, 4};
  const at::TensorOptions options = options_of(p, t);
  const auto spectrum = [&](Role role) {
    Shape shape = p.shape(role);
    std::copy(sizes.begin(), sizes.end(), shape.begin() + 2);
    const at::Tensor grid =
        at::zeros(shape, options.dtype(p.dtype == DType::Float64 ? at::kDouble : at::kFloat));
    on_grid(p, role, grid).copy_(t[role]);
    return at::fft_rfftn(grid, std::nullopt, axes)
        .unflatten(role == kWeight ? 0 : 1, {p.groups, -1});
  };

  const at::NoTF32Guard full_precision;
  const at::Tensor mixed =
      p.pass == Pass::Forward ? at::einsum("ngc...,gkc...->ngk...",
                                           {spectrum(kInput), spectrum(kWeight).conj_physical()})
                                    .flatten(1, 2)
      : p.pass == Pass::BackwardData
          ? at::einsum("ngk...,gkc...->ngc...", {spectrum(kOutput), spectrum(kWeight)})
                .flatten(1, 2)
          : at::einsum("ngc...,ngk...->gkc...",
                       {spectrum(kInput), spectrum(kOutput).conj_physical()})
                .flatten(0, 1);
  return empty_for(p, p.result(), options)
      .copy_(on_grid(p, p.result(), at::fft_irfftn(mixed, sizes, axes)));
}

Route route() {
  return {
      .needs = "a filter of 32 taps or more, and few enough channels that the spectra stay small",
      .notes = [](const Problem&) { return kFft | kSpreadsNonFinite; },
      .applies = applies,
      .run = run};
}

}  // namespace convscope::fft
