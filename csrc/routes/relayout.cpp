// cuDNN in the other layout. The inner algorithm converts its operands, and the caller the result.
#include "routes/route.h"

namespace convscope::relayout {

Problem flipped(Problem p) {
  p.channels_last = !p.channels_last;
  return p;
}

const bool registered =
    register_route({.name = "relayout",
                    .needs = "a type other than float64, which cuDNN takes in one layout only",
                    .applies = [](const Problem& p) { return p.dtype != DType::Float64; },
                    .inner = flipped,
                    .run = [](const Problem&, const Tensors& t,
                              const Algorithm* inner) { return inner->run(t); }});

}  // namespace convscope::relayout
