// cuDNN in the other layout. Tensor cores want channels-last, and cuDNN's own way there is slow.
#include "kernels/common/layouts.h"
#include "kernels/common/route.h"

namespace convscope::relayout {

// Bytes of a pixel's channels. cuDNN pads any others in a pass of its own.
constexpr int64_t kPixelMultiple = 16;

Problem flipped(const Problem& p) {
  Problem q = p;
  q.channels_last = !p.channels_last;
  return q;
}

Problem padded(const Problem& p) {
  const int64_t multiple = kPixelMultiple / size_of(p.dtype);
  Problem q = flipped(p);
  for (int64_t* channels : {&q.input[1], &q.weight[0], &q.weight[1]}) {
    *channels = rounded_up(*channels, multiple);
  }
  return q;
}

template <Problem (*inner)(const Problem&)>
at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* algorithm) {
  const Problem q = inner(p);
  const at::Tensor result = [&] {  // the copies are freed before the result is copied
    Tensors moved;
    for (Role role : p.operands()) moved[role] = laid_out(t[role], q.channels_last, q.shape(role));
    return algorithm->run(moved);
  }();
  return laid_out(result, p.channels_last, p.shape(p.result()), t[kBias]);
}

Sources sources(const Problem& p, const Parameters&) { return transpose_sources(p.dtype); }

Route route() {
  return {.needs = "a type other than float64, which cuDNN takes in one layout only",
          .adds_bias = true,
          .applies = [](const Problem& p) { return p.dtype != DType::Float64; },
          .inner = flipped,
          .run = run<flipped>,
          .sources = sources};
}

// The zeros meet only zeros, or end in channels that are dropped, so no NaN spreads.
Route route_padded() {
  return {
      .needs = "a contiguous layer of one group, not float64, whose channels do not fill 16 bytes",
      .adds_bias = true,
      .applies =
          [](const Problem& p) {
            return p.dtype != DType::Float64 && !p.channels_last && p.groups == 1 &&
                   padded(p).weight != p.weight;
          },
      .inner = padded,
      .run = run<padded>,
      .sources = sources};
}

}  // namespace convscope::relayout
