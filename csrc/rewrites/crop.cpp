// Drops the filter taps that only ever meet padding, as when the image is smaller than the filter.
#include "kernels/common/route.h"
#include "kernels/common/window.h"

namespace convscope::crop {

// The taps along one axis that can reach the input.
Extent live_taps(const Problem& p, int i) {
  const int64_t last_start = (p.shape(kOutput)[i + 2] - 1) * p.stride[i];
  const int64_t dilation = p.dilation[i];
  const int64_t first = pieces_of(std::max<int64_t>(p.padding[i] - last_start, 0), dilation);
  const int64_t last =
      std::min(p.weight[i + 2] - 1, (p.padding[i] + p.input[i + 2] - 1) / dilation);
  return {i + 2, first, last - first + 1};
}

Problem inner(const Problem& p) {
  Problem q = p;
  for (int i = 0; i < p.rank; ++i) {
    const Extent live = live_taps(p, i);
    Problem cropped = q;
    cropped.weight[i + 2] = live.length;
    cropped.padding[i] -= live.start * p.dilation[i];
    // Padding is the same on both sides, so a lopsided crop may change the output.
    if (live.length > 0 && cropped.padding[i] >= 0 && cropped.shape(kOutput) == p.shape(kOutput)) {
      q = cropped;
    }
  }
  return q;
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* algorithm) {
  const Problem q = inner(p);
  std::vector<Extent> kept, whole;
  for (int i = 0; i < p.rank; ++i) {
    const int64_t first = (p.padding[i] - q.padding[i]) / p.dilation[i];
    kept.push_back({i + 2, first, q.weight[i + 2]});
    whole.push_back({i + 2, -first, p.weight[i + 2]});
  }
  if (p.result() == kWeight) return window(algorithm->run(t), whole);
  return algorithm->run({t[kInput], window(t[kWeight], kept), t[kOutput]});
}

Route route() {
  return {.needs = "filter taps that only ever meet padding",
          .applies = [](const Problem& p) { return inner(p).weight != p.weight; },
          .inner = inner,
          .run = run};
}

}  // namespace convscope::crop
