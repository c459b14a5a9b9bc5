// cuDNN in the other layout. Tensor cores want channels-last, and cuDNN's own way there is slow.
#include "kernels/common/layouts.h"
#include "kernels/common/route.h"

namespace convscope::relayout {

Problem flipped(const Problem& p) {
  Problem q = p;
  q.channels_last = !p.channels_last;
  return q;
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* algorithm) {
  const at::Tensor result = [&] {  // the copies are freed before the result is copied
    Tensors moved;
    for (Role role : p.operands()) moved[role] = laid_out(t[role], !p.channels_last);
    return algorithm->run(moved);
  }();
  return laid_out(result, p.channels_last, result.size(1), t[kBias]);
}

Sources sources(const Problem& p, const Parameters&) { return transpose_sources(p.dtype); }

Route route() {
  return {.needs = "a type other than float64, which cuDNN takes in one layout only",
          .adds_bias = true,
          .applies = [](const Problem& p) { return p.dtype != DType::Float64; },
          .inner = flipped,
          .run = run,
          .sources = sources};
}

}  // namespace convscope::relayout
