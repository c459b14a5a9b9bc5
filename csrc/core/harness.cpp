#include "core/harness.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/launcher.h"
#include "core/operation.h"

namespace convscope {
namespace {

constexpr unsigned kBlocks = 2048, kThreads = 256;

// The reference costs samples times terms, which is held near a budget of some milliseconds.
constexpr int64_t kMostSamples = 8192, kFewestSamples = 128;
constexpr int64_t kGpuProducts = int64_t{1} << 27, kCpuProducts = int64_t{1} << 21;

// These tell wrong from imprecise. Sound algorithms stay well below them, FFT and Winograd
// included; the wrong engines known are off by about 1.
double tolerance(const Problem& problem) {
  switch (problem.dtype) {
    case DType::BFloat16:
      return 0.1;
    case DType::Float16:
      return 0.02;
    case DType::Float32:
      return problem.allow_tf32 ? 0.01 : 1e-3;
    default:
      return 1e-9;
  }
}

int64_t terms_per_element(const Problem& p) {
  const Shape w = p.shape(kWeight);
  switch (operation_of(p)) {
    case Operation::Forward:
      return p.elements(kWeight) / w[0];
    case Operation::BackwardData:
      return p.elements(kWeight) / w[1] / p.groups;
    default:
      return p.elements(y_role(p)) / w[0];
  }
}

}  // namespace

Json Verdict::to_json() const {
  return Json::object({{"error", error}, {"fault", Json::or_null(fault)}});
}

Harness::Harness(const Problem& problem, Place place)
    : problem_(problem), place_(std::move(place)) {
  for (Role role : kRoles) {
    if (problem.elements(role) == 0) throw Refused("the tensors are empty, so nothing runs");
  }
  // Results come out near 1, far from where float16 overflows or loses digits.
  const double scale = std::sqrt(3.0) * std::pow(terms_per_element(problem), -0.25);
  for (Role role : kRoles) {
    buffers_[role] = GuardedBuffer(place_, problem.elements(role) * size_of(problem.dtype),
                                   problem.alignment[role]);
    const kernels::Array array = tensor(role, buffers_[role].data()).array;
    const kernels::Bits seed = role + 1;
    if (place_.gpu) {
      core_kernel("convscope_fill")(kBlocks, kThreads, place_.stream, array, seed, scale);
    } else {
      for (int64_t i = 0; i < array.count; ++i) kernels::store_noise(array, i, seed, scale);
    }
  }
}

Pointers Harness::data() const {
  return {buffers_[kInput].data(), buffers_[kWeight].data(), buffers_[kOutput].data()};
}

void* Harness::workspace(size_t bytes) {
  if (!workspace_.data() || workspace_.bytes() < bytes) {
    release_workspace();
    workspace_ = GuardedBuffer(place_, bytes);
  }
  return workspace_.data();
}

kernels::Tensor Harness::tensor(Role role, void* data) const {
  kernels::Tensor t{
      {data, problem_.elements(role), static_cast<int>(problem_.dtype)}, {1, 1, 1, 1, 1}, {}};
  const Shape shape = problem_.shape(role), strides = problem_.strides(role);
  std::copy(shape.begin(), shape.end(), t.size);
  std::copy(strides.begin(), strides.end(), t.stride);
  return t;
}

kernels::Convolution Harness::convolution() const {
  const Problem& p = problem_;
  kernels::Convolution c{};
  c.x = tensor(x_role(p), data()[x_role(p)]);
  c.w = tensor(kWeight, data()[kWeight]);
  c.y = tensor(y_role(p), data()[y_role(p)]);
  std::copy(p.stride.begin(), p.stride.end(), c.stride);
  std::copy(p.padding.begin(), p.padding.end(), c.padding);
  std::copy(p.dilation.begin(), p.dilation.end(), c.dilation);
  c.groups = p.groups;
  c.terms = terms_per_element(p);
  c.operation = static_cast<int>(operation_of(p));
  return c;
}

void Harness::compute_reference() {
  const kernels::Convolution c = convolution();
  const int64_t affordable = (place_.gpu ? kGpuProducts : kCpuProducts) / c.terms;
  const int64_t samples = std::min(problem_.elements(problem_.result()),
                                   std::clamp(affordable, kFewestSamples, kMostSamples));
  std::vector<double> sums(samples);
  if (place_.gpu) {
    const auto device = place_.allocate(samples * sizeof(double));
    place_.set(device.get(), 0, samples * sizeof(double));
    core_kernel("convscope_reference")(samples, kThreads, place_.stream, c, device.get());
    place_.read(sums.data(), device.get(), samples * sizeof(double));
  } else {
    for (int64_t sample = 0; sample < samples; ++sample) {
      kernels::Index at[5];
      kernels::locate_sample(kernels::result_of(c), sample, samples, at);
      for (int64_t i = 0; i < c.terms; ++i) sums[sample] += kernels::term(c, at, i);
    }
  }
  reference_ = std::move(sums);
}

Verdict Harness::check_result(void* result) {
  if (reference_.empty()) compute_reference();
  const kernels::Tensor t = tensor(problem_.result(), result);
  const kernels::Index samples = reference_.size();
  std::vector<double> values(samples + 1);
  if (place_.gpu) {
    const size_t bytes = values.size() * sizeof(double);
    const auto device = place_.allocate(bytes);
    place_.set(device.get(), 0, bytes);
    core_kernel("convscope_inspect")(kBlocks, kThreads, place_.stream, t, samples, device.get());
    place_.read(values.data(), device.get(), bytes);
  } else {
    for (int64_t i = 0; i < t.array.count; ++i) {
      if (!kernels::is_finite(kernels::load(t.array, i))) values.back() = 1;
      if (i >= samples) continue;
      kernels::Index at[5];
      kernels::locate_sample(t, i, samples, at);
      values[i] = kernels::element(t, at);
    }
  }

  double distance = 0, size = 0;
  for (int64_t i = 0; i < samples; ++i) {
    distance += std::pow(values[i] - reference_[i], 2);
    size += std::pow(reference_[i], 2);
  }
  // The 1 is a typical element: a result of very few elements may be near zero by chance.
  Verdict verdict{std::sqrt(distance / (size + 1)), ""};
  if (values.back() != 0) {
    verdict.fault = "it left NaN, Inf or unwritten elements in its result";
  } else if (verdict.error > tolerance(problem_)) {
    verdict.fault = "its relative error against float64 is " + Json(verdict.error).text() +
                    ", over the limit of " + Json(tolerance(problem_)).text();
  }
  return verdict;
}

Verdict Harness::check_runner(const Runner& runner, cudnnHandle_t handle) {
  // First, so that an algorithm that damages its operands cannot damage the reference too.
  if (reference_.empty()) compute_reference();
  const GuardedBuffer& result = buffers_[problem_.result()];
  void* const scratch = workspace(runner.workspace_bytes);
  result.poison(place_, result.bytes());
  workspace_.poison(place_, runner.workspace_bytes);
  runner.run(handle, data(), scratch);
  Verdict verdict = check_result(result.data());
  if (!result.guards_hold(place_, result.bytes())) {
    verdict.fault = "it wrote outside its result";
  } else if (!workspace_.guards_hold(place_, runner.workspace_bytes)) {
    verdict.fault = "it wrote outside its workspace";
  }
  return verdict;
}

}  // namespace convscope
