#include "algorithms/cudnn_algorithm.h"

#include <mutex>

#include "aten/device.h"
#include "kernels/common/layouts.h"

namespace convscope {
namespace {

class CudnnAlgorithm final : public Algorithm {
 public:
  CudnnAlgorithm(const Problem& problem, std::unique_ptr<Runner> runner)
      : problem_(problem.lifted()),
        result_shape_(problem_.shape(problem_.result())),
        runner_(std::move(runner)) {
    id = runner_->id;
    notes = runner_->notes;
    workspace_bytes = runner_->workspace_bytes;
  }

  at::Tensor run(const Tensors& tensors) const override {
    const at::Tensor result = convolve(tensors);
    if (problem_.bias == Bias::Apart) finish_bias_as_pytorch(tensors, problem_.result(), result);
    return result;
  }

  const Runner* runner() const override { return runner_.get(); }

 private:
  at::Tensor operand(const at::Tensor& tensor, Role role) const {
    const at::MemoryFormat format = memory_format(problem_.rank + 2, problem_.channels_last);
    return tensor.is_contiguous(format) ? aligned(tensor, format, problem_.alignment[role])
                                        : laid_out(tensor, problem_.channels_last);
  }

  at::Tensor convolve(const Tensors& tensors) const {
    const at::TensorOptions options = options_of(problem_, tensors);
    Tensors held;
    Pointers data = {};
    for (Role role : kRoles) {
      held[role] = role == problem_.result()
                       ? uninitialised(result_shape_, options, problem_.channels_last)
                       : operand(tensors[role], role);
      data[role] = const_cast<void*>(held[role].const_data_ptr());
    }
    if (problem_.bias == Bias::Fused) {
      held[kBias] = aligned(tensors[kBias], at::MemoryFormat::Contiguous, kFullAlignment);
      data[kBias] = const_cast<void*>(held[kBias].const_data_ptr());
    }
    // The caching allocator keeps the block for this stream, so it may be freed once queued.
    const at::Tensor workspace = scratch_bytes(runner_->workspace_bytes, options.device());
    const cudnnHandle_t handle = current_cudnn_handle();
    const std::lock_guard lock(queueing_);
    runner_->run(handle, data, workspace.data_ptr());
    return std::move(held[problem_.result()]);
  }

  Problem problem_;
  Shape result_shape_;
  std::unique_ptr<Runner> runner_;
  // Some engines keep a call's arguments in the plan while they queue it. It is held for no longer,
  // so threads' kernels still overlap on their streams.
  mutable std::mutex queueing_;
};

}  // namespace

std::unique_ptr<Algorithm> wrap_runner(const Problem& problem, std::unique_ptr<Runner> runner) {
  return std::make_unique<CudnnAlgorithm>(problem, std::move(runner));
}

}  // namespace convscope
