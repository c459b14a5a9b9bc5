// The same convolution, with something other than PyTorch's kernels for its bias.
#include "kernels/common/layouts.h"
#include "kernels/common/route.h"

namespace convscope::own_bias {

at::Tensor run(const Problem& p, const Tensors& given, const Algorithm* inner) {
  Tensors t = given;
  for (Role role : p.operands()) t[role] = laid_out(t[role], p.channels_last);
  return inner->run(t);
}

// Every route that does not add the bias itself leaves it to our kernels.
Route route() {
  return {.needs = "a bias, in the forward pass or in backward_filter",
          .applies = [](const Problem& p) { return p.has_bias(); },
          .inner = [](const Problem& p) { return p; },
          .run = run};
}

Route route_fused() {
  return {.needs = "the forward pass of a channels-last layer with a bias that is not transposed",
          .adds_bias = true,
          .applies =
              [](const Problem& p) {
                return p.has_bias() && p.pass == Pass::Forward && p.channels_last;
              },
          .inner = [](const Problem& p) { return p.with_bias(Bias::Fused); },
          .run = run};
}

}  // namespace convscope::own_bias
