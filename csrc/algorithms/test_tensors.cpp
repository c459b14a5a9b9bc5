#include "algorithms/test_tensors.h"

#include <ATen/ops/from_blob.h>

#include "aten/device.h"

namespace convscope {

TestTensors::TestTensors(const Problem& problem, int device)
    : problem_(problem.lifted()), test_data_(problem, current_place(device)) {
  const Problem& p = problem_;
  const at::Device where = device < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, device);
  const auto options = at::TensorOptions(scalar_type(p.dtype)).device(where);
  for (Role role : kRoles) {
    tensors_[role] =
        at::from_blob(test_data_.data()[role], p.shape(role), p.strides(role), options);
  }
  if (p.has_bias())
    tensors_[kBias] = at::from_blob(test_data_.data()[kBias], p.shape(kBias), options);
}

const Runner* TestTensors::whole_runner(const Algorithm& algorithm) const {
  return problem_.bias == Bias::Apart ? nullptr : algorithm.runner();
}

TestData::Run TestTensors::watched(const Algorithm& algorithm) {
  if (const Runner* runner = whole_runner(algorithm)) {
    return test_data_.guarded(*runner, current_cudnn_handle());
  }
  return [this, &algorithm, result = at::Tensor()]() mutable -> TestData::Product {
    result.reset();
    // What PyTorch's kernels allocate cannot be watched. But the allocator hands out first what was
    // freed last, so this is what they find there, and not the last candidate's answer.
    refusing_on_failure(
        [&] { empty_for(problem_, problem_.result(), tensors_[kInput].options()).fill_(NAN); });
    MemoryWatch watch(test_data_.place());
    refusing_on_failure([&] { result = algorithm.run(tensors_); });
    return {result.const_data_ptr(), watch.guards_held() ? "" : "it wrote outside its memory"};
  };
}

TestResult TestTensors::check(const Algorithm& algorithm) {
  return test_data_.check(watched(algorithm));
}

bool TestTensors::loses_non_finite(const Algorithm& algorithm) {
  return test_data_.loses_non_finite(watched(algorithm));
}

Finding TestTensors::replay(const Algorithm& algorithm,
                            const std::array<std::string_view, 2>& operands) {
  const auto load = [&] {
    if (problem_.has_bias()) tensors_[kBias].zero_();
    for (size_t i = 0; i < operands.size(); ++i) {
      const at::Tensor& target = tensors_[problem_.operands()[i]];
      if (operands[i].size() != target.nbytes()) {
        throw std::invalid_argument("the saved tensors do not fit the problem");
      }
      refusing_on_failure([&] {
        target.copy_(at::from_blob(const_cast<char*>(operands[i].data()), target.sizes(),
                                   target.options().device(at::kCPU)));
      });
    }
  };
  const Place& place = test_data_.place();
  Subject subject{problem_, test_data_.data(), Layout::packed(problem_)};
  subject.transforms = algorithm.notes & (kFft | kWinograd);
  subject.problem.allow_tf32 &= place.gpu;
  const TestData::Run run = watched(algorithm);
  Finding finding;
  test_data_.with_other_data([&] {
    load();
    subject.data[problem_.result()] = const_cast<void*>(run().result);
    const LiveCheck live_check(subject, LiveCheck::Depth::Full, 0, place);
    place.synchronize();
    finding = live_check.conclude();
  });
  return finding;
}

std::function<void()> TestTensors::launcher(const Algorithm& algorithm) {
  const Runner* runner = whole_runner(algorithm);
  if (!runner) return [this, &algorithm] { refusing_on_failure([&] { algorithm.run(tensors_); }); };
  return [runner, handle = current_cudnn_handle(), data = test_data_.data(),
          workspace = test_data_.workspace(runner->workspace_bytes)] {
    runner->run(handle, data, workspace);
  };
}

}  // namespace convscope
