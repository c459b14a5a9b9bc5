#include "check/test_data.h"

#include <algorithm>
#include <cmath>

#include "check/live_check.h"
#include "core/errors.h"
#include "core/operation.h"
#include "gpu/launcher.h"

namespace convscope {
namespace {

// Real gradients are far below 1, where the type allows. In float16 people scale the loss.
constexpr double kGradientScale = 0x1p-14;

}  // namespace

TestData::TestData(const Problem& problem, Place place)
    : problem_(problem), place_(std::move(place)) {
  for (Role role : kRoles) {
    if (problem.elements(role) == 0) throw Refused("the tensors are empty, so nothing runs");
  }
  for (Role role : kRoles) {
    buffers_[role] = GuardedBuffer(place_, problem.elements(role) * size_of(problem.dtype),
                                   problem.alignment[role]);
  }
  if (problem.has_bias()) {
    buffers_[kBias] = GuardedBuffer(place_, problem.elements(kBias) * size_of(problem.dtype));
  }
  fill(Data::Noise);
}

// Finite results come out near 1 at most, far from where float16 overflows.
kernels::Pattern TestData::pattern(Data data, Role role) const {
  const Problem& p = problem_;
  const kernels::Bits seed = 3 * static_cast<int>(data) + role + 1;
  if (role == kBias) return {seed + 8, 0.25, 0.75, false, 0, 0};
  const double terms = terms_per_element(p);
  if (data == Data::Noise) return {seed, 0, std::sqrt(3.0) * std::pow(terms, -0.25), false, 0, 0};
  if (data == Data::Lifelike) {
    const bool small = role == kOutput && p.dtype != DType::Float16;
    const double scale = std::sqrt(8 / std::max(terms, 8.0)) * (small ? kGradientScale : 1);
    return {seed, role == kInput ? 0 : scale / 2, scale, role == kInput, 0, 0};
  }

  // One operand is all +Inf. The other has one sign, or NaN, for each channel of the result.
  const Operation operation = operation_of(p);
  if (role != (operation == Operation::BackwardFilter ? y_role(p) : kWeight)) {
    return {seed, INFINITY, 0, false, 0, 0};
  }
  const Shape sizes = p.shape(role), strides = p.strides(role);
  if (operation == Operation::BackwardData && sizes[1] == 1) {
    return {seed, 1, 0.5, false, strides[0] * sizes[0] / p.groups, p.groups};
  }
  const int axis = operation == Operation::Forward ? 0 : 1;
  return {seed, 1, 0.5, false, strides[axis], sizes[axis]};
}

void TestData::fill(Data data) {
  const auto [first, second] = problem_.operands();
  for (Role role : {first, second, kBias}) {
    if (!buffers_[role].data()) continue;
    const kernels::Array array{buffers_[role].data(), problem_.elements(role),
                               static_cast<int>(problem_.dtype)};
    const kernels::Pattern values = pattern(data, role);
    if (place_.gpu) {
      reference_kernel("convscope_fill")(kReferenceBlocks, kReferenceThreads, place_.stream, array,
                                         values);
    } else {
      for (int64_t i = 0; i < array.count; ++i) {
        kernels::store(array, i, kernels::made_up(values, i));
      }
    }
  }
}

Pointers TestData::data() const {
  return {buffers_[kInput].data(), buffers_[kWeight].data(), buffers_[kOutput].data(),
          buffers_[kBias].data()};
}

void* TestData::workspace(size_t bytes) {
  if (!workspace_.data() || workspace_.bytes() < bytes) {
    release_workspace();
    workspace_ = GuardedBuffer(place_, bytes);
  }
  return workspace_.data();
}

TestData::Run TestData::guarded(const Runner& runner, cudnnHandle_t handle) {
  return [this, &runner, handle]() -> Product {
    const GuardedBuffer& result = buffers_[problem_.result()];
    void* const scratch = workspace(runner.workspace_bytes);
    result.poison(place_, result.bytes());
    workspace_.poison(place_, runner.workspace_bytes);
    runner.run(handle, data(), scratch);
    if (!result.guards_hold(place_, result.bytes())) {
      return {result.data(), "it wrote outside its result"};
    }
    const bool kept_within = workspace_.guards_hold(place_, runner.workspace_bytes);
    return {result.data(), kept_within ? "" : "it wrote outside its workspace"};
  };
}

void TestData::with_other_data(const std::function<void()>& work) {
  try {
    work();
  } catch (const Refused&) {
    fill(Data::Noise);
    throw;
  }
  fill(Data::Noise);
}

const Reference* TestData::prepare_bias_gradient(Data kind) {
  if (!problem_.has_bias() || problem_.result() != kWeight || kind == Data::NonFinite)
    return nullptr;
  const GuardedBuffer& gradient = buffers_[kBias];
  gradient.poison(place_, gradient.bytes());
  const Subject sum =
      bias_gradient_of({problem_, data(), Layout::packed(problem_)}, gradient.data(), 1);
  return &bias_references_.try_emplace(kind, sum.problem, sum.data, sum.layout, place_)
              .first->second;
}

TestResult TestData::trial(Data kind, const Run& run) {
  TestResult verdict;
  with_other_data([&] {
    fill(kind);
    // First, so that an algorithm that damages its operands cannot damage the reference too.
    const Reference& reference =
        references_.try_emplace(kind, problem_, data(), Layout::packed(problem_), place_)
            .first->second;
    const Reference* const bias_reference = prepare_bias_gradient(kind);
    Product product = run();
    verdict = reference.judge(product.result);
    if (bias_reference && verdict.kind == TestResult::Kind::Right) {
      const GuardedBuffer& gradient = buffers_[kBias];
      if (TestResult of_bias = bias_reference->judge(gradient.data()); !of_bias.fault.empty()) {
        verdict = std::move(of_bias);
        verdict.fault += ", in the bias's gradient";
      }
      if (!gradient.guards_hold(place_, gradient.bytes())) {
        product.trespass = "it wrote outside the bias's gradient";
      }
    }
    if (!product.trespass.empty()) {
      verdict = {TestResult::Kind::Trespassed, verdict.error, product.trespass};
    }
  });
  return verdict;
}

bool TestData::loses_non_finite(const Run& run) {
  // Its other faults mean nothing here: an FFT, or a product with padding, makes NaN of Inf.
  return trial(Data::NonFinite, run).kind == TestResult::Kind::LostNonFinite;
}

TestResult TestData::check(const Run& run) {
  const TestResult on_noise = trial(Data::Noise, run);
  if (on_noise.kind != TestResult::Kind::Right) return on_noise;
  TestResult verdict = trial(Data::Lifelike, run);
  verdict.error = std::max(verdict.error, on_noise.error);
  if (verdict.kind != TestResult::Kind::Right) {
    verdict.fault += ", on data with a mean";
  } else if (loses_non_finite(run)) {
    verdict.notes = kLosesNonFinite;
  }
  return verdict;
}

}  // namespace convscope
