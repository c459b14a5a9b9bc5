#include "aten/call.h"

#include <ATen/Context.h>

#include <algorithm>

#include "aten/tensors.h"
#include "aten/versions.h"

namespace convscope {
namespace {

// Follows a tensor through PyTorch's layout conversions without making them.
class View {
 public:
  explicit View(const at::Tensor& tensor)
      : sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        alignment_(alignment_of(tensor.const_data_ptr())) {}

  int64_t alignment() const { return alignment_; }
  at::Tensor stand_in_for(const at::Tensor& tensor) const {
    return stand_in(sizes_, strides_, tensor);
  }
  bool take_copied() { return std::exchange(copied_, false); }

  bool suggests_channels_last() const {
    return sizes_.size() == 4 ? c10::is_channels_last_strides_2d(sizes_, strides_)
                              : c10::is_channels_last_strides_3d(sizes_, strides_);
  }

  // Tensor::unsqueeze(2), for a 1-D convolution.
  View& lift() {
    if (sizes_.size() != 3) return *this;
    strides_.insert(strides_.begin() + 2, sizes_[2] * strides_[2]);
    sizes_.insert(sizes_.begin() + 2, 1);
    return *this;
  }

  // Tensor::contiguous(format).
  View& pack(bool channels_last) {
    const c10::DimVector packed = strides_when_packed(channels_last);
    for (size_t dim = 0; dim < sizes_.size(); ++dim) {
      if (sizes_[dim] != 1 && strides_[dim] != packed[dim]) return copy(channels_last);
    }
    return *this;
  }

  // Tensor::to(format), which trusts what the strides suggest.
  View& convert(bool channels_last) {
    return suggests_channels_last() == channels_last ? *this : copy(channels_last);
  }

 private:
  c10::DimVector strides_when_packed(bool channels_last) const {
    const Shape strides = packed_strides({sizes_.begin(), sizes_.end()}, channels_last);
    return {strides.begin(), strides.end()};
  }

  View& copy(bool channels_last) {
    strides_ = strides_when_packed(channels_last);
    alignment_ = kFullAlignment;
    copied_ = true;
    return *this;
  }

  c10::DimVector sizes_, strides_;
  int64_t alignment_;
  bool copied_ = false;
};

bool alike(const at::Tensor& a, const at::Tensor& b) {
  return b.defined() && a.scalar_type() == b.scalar_type() && a.device() == b.device() &&
         b.layout() == at::kStrided;
}

// PyTorch would copy a 1-D input that is not contiguous, only to look at its shape.
at::Tensor input_to_ask_about(const at::Tensor& input) {
  if (input.dim() != 3 || input.is_contiguous()) return input;
  return stand_in(input.sizes(), packed_strides(input.sizes().vec(), false), input);
}

std::optional<Call> describe_call(const Arguments& a, const std::optional<at::Tensor>& bias,
                                  const Settings& settings) {
  if (!a.input.defined() || !alike(a.input, a.weight)) return std::nullopt;
  const auto dtype = dtype_of(a.input);
  const int64_t dims = a.weight.dim();
  if (!dtype || dims < 3 || dims > 5 || a.input.dim() != dims || a.weight.numel() == 0 ||
      (bias && bias->defined() && !alike(a.input, *bias))) {
    return std::nullopt;
  }
  const bool is_direct = settings.entry != Entry::Convolution;
  const auto has_each_axis = [&](auto values) { return std::ssize(values) == dims - 2; };
  if (is_direct &&
      !std::ranges::all_of(std::array{a.stride, a.padding, a.dilation}, has_each_axis)) {
    return std::nullopt;
  }
  const int device = a.input.is_cuda() ? a.input.get_device() : -1;
  Call call{{}, Backend::Empty, device, settings.switches, settings.entry};
  try {
    call.backend = at::native::select_conv_backend(input_to_ask_about(a.input), a.weight, bias,
                                                   a.stride, a.padding, a.dilation, a.transposed,
                                                   a.output_padding, a.groups, std::nullopt);
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  if (is_direct && call.backend != Backend::Empty) {
    call.backend = a.transposed ? Backend::CudnnTranspose : Backend::Cudnn;
  }

  Problem& p = call.problem;
  p.rank = dims - 2;
  p.dtype = *dtype;
  p.deterministic = settings.deterministic;
  p.allow_tf32 = settings.allow_tf32;
  p = p.under_tf32_override();
  p.groups = a.groups.expect_int();
  p.transposed = a.transposed;
  std::ranges::copy(a.input.sizes(), p.input.begin());
  std::ranges::copy(a.weight.sizes(), p.weight.begin());
  const auto at_axis = [](c10::SymIntArrayRef values, int axis) {
    return values[values.size() == 1 ? 0 : axis].expect_int();
  };
  for (int i = 0; i < p.rank; ++i) {
    p.stride[i] = at_axis(a.stride, i);
    p.padding[i] = at_axis(a.padding, i);
    p.dilation[i] = at_axis(a.dilation, i);
    if (a.transposed) p.output_padding[i] = at_axis(a.output_padding, i);
    if (p.input[i + 2] == 0 || p.output_padding[i] >= std::max(p.stride[i], p.dilation[i])) {
      return std::nullopt;
    }
  }
  const Shape output = p.shape(kOutput);
  if (*std::min_element(output.begin() + 1, output.end()) <= 0) return std::nullopt;
  return call;
}

bool cudnn_layout(const Call& call, const View& a, const View& b) {
  return call.problem.dtype != DType::Float64 &&
         (a.suggests_channels_last() || b.suggests_channels_last());
}

// The layout that the backend is first handed its tensors in.
bool backend_layout(const Call& call, const Arguments& a, const View& input, const View& weight) {
  if (call.uses_cudnn()) return cudnn_layout(call, input, weight);
  const bool lifted = call.problem.rank == 1;
  return at::native::_determine_backend_memory_format(
             lifted ? input.stand_in_for(a.input) : a.input,
             lifted ? weight.stand_in_for(a.weight) : a.weight,
             call.backend) != at::MemoryFormat::Contiguous;
}

// cuDNN's wrappers choose the layout again, from the two tensors that the pass reads.
Call settle(Call call, Pass pass, bool layout, std::pair<Role, View> a, std::pair<Role, View> b) {
  if (call.uses_cudnn()) layout = cudnn_layout(call, a.second, b.second);
  Problem& p = call.problem;
  p.pass = pass;
  call.result_channels_last = layout;
  p.channels_last = layout && p.dtype != DType::Float64;
  for (auto& [role, view] : {std::tie(a.first, a.second), std::tie(b.first, b.second)}) {
    // A CPU tensor can even straddle its elements. Our algorithms then work on a copy.
    p.alignment[role] = std::max(view.pack(layout).alignment(), size_of(p.dtype));
    call.copied[role] = view.take_copied();
  }
  return call;
}

View input_view(const at::Tensor& input) {
  View view(input);
  if (input.dim() == 3) view.pack(false).lift();
  return view;
}

}  // namespace

Settings Settings::current() {
  const at::Context& flags = at::globalContext();
  return {flags.deterministicCuDNN() || flags.deterministicAlgorithms(), convolutions_allow_tf32(),
          current_switches()};
}

std::optional<Call> forward_call(const Arguments& a, const std::optional<at::Tensor>& bias,
                                 const Settings& settings) {
  auto call = describe_call(a, bias, settings);
  if (!call) return call;
  if (bias && bias->defined()) call->problem.bias = Bias::Apart;
  View input = input_view(a.input), weight = View(a.weight).lift();
  const bool layout = backend_layout(*call, a, input, weight);
  return settle(*call, Pass::Forward, layout, {kInput, input.pack(layout)}, {kWeight, weight});
}

std::vector<Call> backward_calls(const Arguments& a, const at::Tensor& grad_output,
                                 const Settings& settings, std::array<bool, 3> mask) {
  const auto [data, filter, bias] = mask;
  auto call = describe_call(a, std::nullopt, settings);
  if (!call || !alike(a.input, grad_output) ||
      grad_output.sizes() != at::IntArrayRef(call->problem.shape(kOutput))) {
    return {};
  }

  View input = input_view(a.input), weight = View(a.weight).lift(), grad = View(grad_output).lift();
  const bool layout = backend_layout(*call, a, input, weight);
  if (filter) input.pack(layout);
  if (call->backend == Backend::Cudnn) grad.convert(input.suggests_channels_last());
  if (call->backend == Backend::CudnnTranspose) grad.pack(input.suggests_channels_last());

  std::vector<Call> calls;
  if (data) {
    calls.push_back(settle(*call, Pass::BackwardData, layout, {kOutput, grad}, {kWeight, weight}));
    if (!call->uses_cudnn()) grad.pack(layout);
    grad.take_copied();  // the two passes share that copy
  }
  if (bias) call->problem.bias = Bias::Apart;
  if (filter)
    calls.push_back(settle(*call, Pass::BackwardFilter, layout, {kInput, input}, {kOutput, grad}));
  return calls;
}

const char* name_of(Backend backend) {
  static const std::pair<Backend, const char*> names[] = {
      {Backend::Cudnn, "cudnn"},
      {Backend::CudnnTranspose, "cudnn"},
      {Backend::CudaDepthwise2d, "cuda_depthwise2d"},
      {Backend::CudaDepthwise3d, "cuda_depthwise3d"},
      {Backend::Empty, "empty"},
      {Backend::Mkldnn, "mkldnn"},
      {Backend::MkldnnTranspose, "mkldnn_transpose"},
      {Backend::NnpackSpatial, "nnpack"},
      {Backend::Slow2d, "slow2d"},
      {Backend::Slow3d, "slow3d"},
      {Backend::SlowDilated2d, "slow_dilated2d"},
      {Backend::SlowDilated3d, "slow_dilated3d"},
      {Backend::SlowTranspose2d, "slow_transpose2d"},
      {Backend::SlowTranspose3d, "slow_transpose3d"},
      {Backend::Winograd3x3Depthwise, "winograd3x3_depthwise"},
      {Backend::Xnnpack2d, "xnnpack"}};
  for (const auto& [known, name] : names) {
    if (known == backend) return name;
  }
  return "other";
}

}  // namespace convscope
