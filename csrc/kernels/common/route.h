// A route runs a convolution as something else: a matrix product, an FFT, another convolution.
//
// To add one, put a file in this folder that calls register_route. Routes see 2-D and 3-D problems
// that are not transposed; the caller maps the others onto those. They keep no state.
#pragma once

#include <functional>
#include <map>

#include "aten/algorithm.h"

namespace convscope {

struct Route {
  std::string name;
  std::string needs;  // completes "this route needs ..."
  // To its result, from the fourth tensor. Otherwise it is given none, and our kernels follow it.
  bool adds_bias = false;
  int first_architecture = 0;  // for which its kernels compile; 80 is sm_80
  std::function<Notes(const Problem&)> notes = [](const Problem&) { return Notes{0}; };
  std::function<bool(const Problem&)> applies;
  // The convolution that it hands on, if any. That one's algorithm is tuned like any other.
  // It is asked about the problem without its bias.
  std::function<Problem(const Problem&)> inner;
  // Returns a new tensor of the result's shape and type, with any strides.
  std::function<at::Tensor(const Problem&, const Tensors&, const Algorithm* inner)> run;
};

inline Problem inner_problem(const Route& route, const Problem& problem) {
  return route.inner(problem.with_bias(Bias::None));
}

inline std::map<std::string, Route>& all_routes() {
  static auto* const routes = new std::map<std::string, Route>;
  return *routes;
}

inline bool register_route(const Route& route) {
  return all_routes().emplace(route.name, route).second;
}

}  // namespace convscope
