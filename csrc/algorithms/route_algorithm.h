// A route, fitted to one problem.
#pragma once

#include "kernels/common/route.h"

namespace convscope {

// Routes see every problem as an ordinary convolution. For a transposed layer that is the one
// whose input is the layer's output. Nothing if there is no such convolution.
std::optional<Problem> as_route_sees(const Problem& problem);

inline Problem inner_problem(const Route& route, const Problem& seen) {
  return route.inner(seen.with_bias(Bias::None));
}

// `run` is the route's, as configured by `choice`. `inner` is null if it hands nothing on.
std::unique_ptr<Algorithm> wrap_route(const Route& route, const RouteChoice& choice, Route::Run run,
                                      const Problem& problem, std::unique_ptr<Algorithm> inner);

}  // namespace convscope
