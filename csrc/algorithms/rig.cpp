#include "algorithms/rig.h"

#include <ATen/ops/from_blob.h>

#include "aten/device.h"

namespace convscope {

Rig::Rig(const Problem& problem, int device) : harness_(problem, current_place(device)) {
  const Problem p = problem.lifted();
  const at::Device where = device < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, device);
  for (Role role : kRoles) {
    tensors_[role] = at::from_blob(harness_.data()[role], p.shape(role), p.strides(role),
                                   at::TensorOptions(scalar_type(p.dtype)).device(where));
  }
}

Verdict Rig::check(const Algorithm& algorithm) {
  if (const Runner* runner = algorithm.runner()) {
    return harness_.check_runner(*runner, current_cudnn_handle());
  }
  return harness_.check_result(algorithm.run(tensors_).data_ptr());
}

std::function<void()> Rig::launcher(const Algorithm& algorithm) {
  const Runner* runner = algorithm.runner();
  if (!runner) return [this, &algorithm] { algorithm.run(tensors_); };
  return [runner, handle = current_cudnn_handle(), data = harness_.data(),
          workspace = harness_.workspace(runner->workspace_bytes)] {
    runner->run(handle, data, workspace);
  };
}

}  // namespace convscope
