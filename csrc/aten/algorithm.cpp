#include "aten/algorithm.h"

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/Allocator.h>

#include "aten/device.h"
#include "core/legacy.h"

namespace convscope {
namespace {

class CudnnAlgorithm final : public Algorithm {
 public:
  CudnnAlgorithm(const Problem& problem, std::unique_ptr<Runner> runner)
      : problem_(problem.lifted()),
        result_shape_(problem_.shape(problem_.result())),
        runner_(std::move(runner)) {
    id = runner_->id;
    backend = is_legacy_id(id) ? "cudnn_legacy" : "cudnn";
    notes = runner_->notes;
    workspace_bytes = runner_->workspace_bytes;
  }

  at::Tensor run(const Tensors& tensors) const override {
    const at::MemoryFormat format = memory_format(problem_.rank + 2, problem_.channels_last);
    Tensors held;
    Pointers data;
    for (Role role : kRoles) {
      if (role == problem_.result()) {
        held[role] = at::detail::empty_cuda(result_shape_, scalar_type(problem_.dtype),
                                            at::Device(at::kCUDA), format);
      } else {
        held[role] = aligned(tensors[role], format, problem_.alignment[role]);
      }
      data[role] = const_cast<void*>(held[role].const_data_ptr());
    }
    // The caching allocator keeps the block for this stream, so it may be freed once queued.
    const c10::DataPtr workspace = c10::GetAllocator(at::kCUDA)->allocate(runner_->workspace_bytes);
    runner_->run(current_cudnn_handle(), data, workspace.get());
    return std::move(held[problem_.result()]);
  }

  const Runner* runner() const override { return runner_.get(); }

 private:
  Problem problem_;
  Shape result_shape_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace

at::MemoryFormat memory_format(int64_t dims, bool channels_last) {
  if (!channels_last) return at::MemoryFormat::Contiguous;
  return dims == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast;
}

at::ScalarType scalar_type(DType dtype) {
  constexpr at::ScalarType types[] = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble};
  return types[static_cast<size_t>(dtype)];
}

at::Tensor empty_for(const Problem& problem, Role role, const at::TensorOptions& options) {
  return at::empty(problem.shape(role), options,
                   memory_format(problem.rank + 2, problem.channels_last));
}

at::Tensor aligned(const at::Tensor& tensor, at::MemoryFormat format, int64_t alignment) {
  at::Tensor result = tensor.contiguous(format);
  if (alignment_of(result.const_data_ptr()) < alignment) result = result.clone(format);
  return result;
}

at::Tensor packed(const at::Tensor& tensor, bool channels_last) {
  at::Tensor result = tensor.contiguous(memory_format(tensor.dim(), channels_last));
  // Axes of size 1 can have any stride, and PyTorch reads the layout from them.
  const Shape strides = packed_strides(result.sizes().vec(), channels_last);
  return result.strides() == at::IntArrayRef(strides) ? result
                                                      : result.as_strided(result.sizes(), strides);
}

at::TensorOptions options_of(const Problem& problem, const Tensors& tensors) {
  return tensors[problem.operands()[0]].options();
}

std::unique_ptr<Algorithm> wrap_runner(const Problem& problem, std::unique_ptr<Runner> runner) {
  return std::make_unique<CudnnAlgorithm>(problem, std::move(runner));
}

}  // namespace convscope
