// cuDNN in the other layout.
#include "aten/device.h"
#include "aten/versions.h"
#include "core/legacy.h"
#include "routes/route.h"

namespace convscope::relayout {

// Below this, the launch is all that a copy costs.
constexpr int64_t kLargeTensor = 1 << 16;

Problem flipped(Problem p) {
  p.channels_last = !p.channels_last;
  return p;
}

// cuDNN transposes in tiles, which is quicker than ATen's general copy.
at::Tensor into_layout_of(const Problem& p, Role role, const at::Tensor& tensor) {
  const auto is_in = [&](bool layout) {
    return tensor.is_contiguous(memory_format(tensor.dim(), layout));
  };
  if (!tensor.is_cuda() || !current_switches().cudnn_enabled || is_in(p.channels_last) ||
      !is_in(!p.channels_last) || tensor.numel() < kLargeTensor || tensor.numel() > INT_MAX ||
      alignment_of(tensor.const_data_ptr()) < kFullAlignment) {
    return packed(tensor, p.channels_last);
  }
  at::Tensor result = empty_for(p, role, tensor.options());
  change_layout(current_cudnn_handle(), p, role, tensor.const_data_ptr(),
                result.mutable_data_ptr());
  return result;
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* inner) {
  Tensors moved;
  for (Role role : p.operands()) moved[role] = into_layout_of(flipped(p), role, t[role]);
  return into_layout_of(p, p.result(), inner->run(moved));
}

const bool registered =
    register_route({.name = "relayout",
                    .needs = "a type other than float64, which cuDNN takes in one layout only",
                    .applies = [](const Problem& p) { return p.dtype != DType::Float64; },
                    .inner = flipped,
                    .run = run});

}  // namespace convscope::relayout
