// A route runs a convolution as something else: a kernel of ours, an FFT, another convolution.
//
// This is its code. Its name, words, version and traits are its line in the one registry,
// python/convscope/values/routes.py. Routes see 2-D and 3-D problems that are not transposed; the
// caller maps the others onto those. They keep nothing of a call's tensors.
#pragma once

#include <functional>
#include <optional>

#include "aten/algorithm.h"
#include "aten/device.h"
#include "core/errors.h"
#include "core/rounding.h"

namespace convscope {

using Sources = std::vector<std::string>;  // for NVRTC

struct Route {
  // Returns a new tensor of the result's shape and type, with any strides.
  using Run = std::function<at::Tensor(const Problem&, const Tensors&, const Algorithm* inner)>;

  std::string needs;  // completes "this route needs ..."
  // To its result, from the fourth tensor. Otherwise it is given none, and our kernels follow it.
  bool adds_bias = false;
  // Its backward_filter also writes the bias's gradient, to the fourth tensor if it is given one.
  bool sums_bias = false;
  int first_architecture = 0;  // for which its kernels compile; 80 is sm_80
  std::function<Notes(const Problem&)> notes = [](const Problem&) { return Notes{0}; };
  std::function<bool(const Problem&)> applies;
  // The convolution that it hands on, if any. That one's algorithm is tuned like any other.
  // It is asked about the problem without its bias.
  std::function<Problem(const Problem&)> inner = nullptr;
  Run run = nullptr;

  // A route with parameters has these two in place of `run`. Its configurations come best first,
  // and a bare name stands for the first.
  std::function<std::vector<Parameters>(const Problem&, const GpuLimits&)> configs =
      [](const Problem&, const GpuLimits&) { return std::vector<Parameters>(1); };
  // Plans, once for a problem. It may be given anything that a user typed, or that was tuned for
  // another size, and throws Refused for what it cannot run.
  std::function<Run(const Problem&, const Parameters&, const GpuLimits&)> configured = nullptr;

  // All that it may launch, to compile ahead. A saved pick's parameters come here unchecked.
  std::function<Sources(const Problem&, const Parameters&)> sources =
      [](const Problem&, const Parameters&) { return Sources(); };
  bool uses_cublas = false;  // the registry sets it

  // Completes "this route needs ...", unless it can run the problem on such a GPU.
  std::optional<std::string> unmet_need(const Problem& seen, int architecture) const {
    if (!applies(seen)) return needs;
    if (first_architecture <= architecture) return std::nullopt;
    return c10::str("a GPU of sm_", first_architecture, " or later, and this one is sm_",
                    architecture);
  }
};

// Their values in this order. Throws Refused unless they have just these names.
template <size_t N>
std::array<int, N> values_of(const Parameters& parameters, const char* const (&names)[N]) {
  std::array<int, N> values;
  for (size_t i = 0; i < N; ++i) {
    if (parameters.size() != N || !parameters.contains(names[i])) {
      throw Refused("this route's parameters are " + c10::Join(", ", std::to_array(names)));
    }
    values[i] = parameters.at(names[i]);
  }
  return values;
}

}  // namespace convscope
