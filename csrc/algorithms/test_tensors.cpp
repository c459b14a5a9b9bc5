#include "algorithms/test_tensors.h"

#include <ATen/ops/from_blob.h>

#include "aten/device.h"

namespace convscope {

Rig::Rig(const Problem& problem, int device)
    : problem_(problem.lifted()), harness_(problem, current_place(device)) {
  const Problem& p = problem_;
  const at::Device where = device < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, device);
  const auto options = at::TensorOptions(scalar_type(p.dtype)).device(where);
  for (Role role : kRoles) {
    tensors_[role] = at::from_blob(harness_.data()[role], p.shape(role), p.strides(role), options);
  }
  if (p.has_bias())
    tensors_[kBias] = at::from_blob(harness_.data()[kBias], p.shape(kBias), options);
}

const Runner* Rig::whole_runner(const Algorithm& algorithm) const {
  return problem_.bias == Bias::Apart ? nullptr : algorithm.runner();
}

Harness::Run Rig::watched(const Algorithm& algorithm) {
  if (const Runner* runner = whole_runner(algorithm)) {
    return harness_.guarded(*runner, current_cudnn_handle());
  }
  return [this, &algorithm, result = at::Tensor()]() mutable -> Harness::Product {
    result.reset();
    // What PyTorch's kernels allocate cannot be watched. But the allocator hands out first what was
    // freed last, so this is what they find there, and not the last candidate's answer.
    refusing_on_failure(
        [&] { empty_for(problem_, problem_.result(), tensors_[kInput].options()).fill_(NAN); });
    MemoryWatch watch(harness_.place());
    refusing_on_failure([&] { result = algorithm.run(tensors_); });
    return {result.const_data_ptr(), watch.guards_held() ? "" : "it wrote outside its memory"};
  };
}

Verdict Rig::check(const Algorithm& algorithm) { return harness_.check(watched(algorithm)); }

bool Rig::loses_non_finite(const Algorithm& algorithm) {
  return harness_.loses_non_finite(watched(algorithm));
}

Finding Rig::replay(const Algorithm& algorithm, const std::array<std::string_view, 2>& operands) {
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
  const Place& place = harness_.place();
  Subject subject{problem_, harness_.data(), Layout::packed(problem_)};
  subject.transforms = algorithm.notes & (kFft | kWinograd);
  subject.problem.allow_tf32 &= place.gpu;
  const Harness::Run run = watched(algorithm);
  Finding finding;
  harness_.with_other_data([&] {
    load();
    subject.data[problem_.result()] = const_cast<void*>(run().result);
    const Audit audit(subject, Audit::Depth::Full, 0, place);
    place.synchronize();
    finding = audit.conclude();
  });
  return finding;
}

std::function<void()> Rig::launcher(const Algorithm& algorithm) {
  const Runner* runner = whole_runner(algorithm);
  if (!runner) return [this, &algorithm] { refusing_on_failure([&] { algorithm.run(tensors_); }); };
  return [runner, handle = current_cudnn_handle(), data = harness_.data(),
          workspace = harness_.workspace(runner->workspace_bytes)] {
    runner->run(handle, data, workspace);
  };
}

}  // namespace convscope
