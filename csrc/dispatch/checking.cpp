#include "dispatch/checking.h"

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include "aten/device.h"
#include "aten/versions.h"
#include "core/errors.h"

namespace convscope {
namespace {

bool may_transform(const Call& call, const Outcome& outcome) {
  if (!outcome.algorithm.empty()) return outcome.notes & (kFft | kWinograd);
  return call.uses_cudnn() || call.backend == Backend::NnpackSpatial ||
         call.backend == Backend::Xnnpack2d || call.backend == Backend::Winograd3x3Depthwise;
}

// The problem's flag is cuDNN's. PyTorch's other kernels have flags of their own.
bool may_cut_float32(const Call& call, const Outcome& outcome) {
  if (call.device < 0) return cpu_may_cut_float32();
  return call.problem.allow_tf32 || !outcome.backend.starts_with("cudnn");
}

void* address(const at::Tensor& tensor) { return const_cast<void*>(tensor.const_data_ptr()); }

// Another library's kernel may return anything.
void require_like(const at::Tensor& tensor, const at::Tensor& weight, const Shape& shape) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || !tensor.has_storage() ||
      tensor.scalar_type() != weight.scalar_type() || tensor.device() != weight.device() ||
      tensor.sizes() != at::IntArrayRef(shape) || tensor.is_neg()) {
    throw Refused("its tensors were not plain ones of one type and the expected shapes");
  }
  if (!tensor.numel()) throw Refused("its batch was empty");
}

std::map<std::string, std::string> copies_of(const std::map<std::string, at::Tensor>& tensors,
                                             int64_t most_bytes) {
  std::map<std::string, std::string> copies;
  for (const auto& entry : tensors) most_bytes -= entry.second.nbytes();
  if (most_bytes < 0) return {};
  try {
    const c10::impl::ExcludeDispatchKeyGuard plain(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    for (const auto& [name, tensor] : tensors) {
      const at::Tensor copy = tensor.cpu().contiguous();
      copies[name].assign(static_cast<const char*>(copy.const_data_ptr()), copy.nbytes());
    }
  } catch (const std::exception&) {
    return {};
  }
  return copies;
}

// The same number in a forward and in the backward of its own autograd node, if that is given the
// very tensor that was saved, at the same version. Zero where no node saves it, as in compiled
// code, whose kernels count no version. Nor does a write through `.data`, so the log marks such
// calls.
uint64_t saved_input_number(const CallTensors& tensors, Pass pass) {
  const at::Tensor& input = tensors.operands[kInput];
  uint64_t number = at::sequence_number::peek() - 1;
  if (pass == Pass::Forward) {
    if (!c10::GradMode::is_enabled() || !tensors.operands[kWeight].requires_grad()) return 0;
  } else if (const auto node = torch::autograd::get_current_node()) {
    number = node->sequence_nr();
  } else {
    return 0;
  }
  if (input.is_inference()) return 0;
  for (const uint64_t part : {reinterpret_cast<uint64_t>(input.unsafeGetTensorImpl()),
                              reinterpret_cast<uint64_t>(input.const_data_ptr()),
                              static_cast<uint64_t>(input._version())}) {
    number = kernels::scramble(number) + part;
  }
  return kernels::scramble(number);
}

// A training step would otherwise read its largest tensors twice: the input again for the filter's
// gradient, and the output's gradient once for each pass.
SharedOperands shared_operands(const CallTensors& tensors, Pass pass) {
  SharedOperands shared = {};
  if (pass != Pass::BackwardData) shared[kInput] = saved_input_number(tensors, pass);
  if (pass != Pass::Forward) shared[kOutput] = tensors.serial;
  return shared;
}

}  // namespace

DueCheck::DueCheck(Checker& checker, const Tallied& where, const Call& call, const Outcome& outcome)
    : checker_(&checker),
      where_(where),
      problem_(call.problem),
      device_(call.device),
      transforms_(may_transform(call, outcome)),
      fused_(outcome.backend == kFusedBackend) {
  problem_.allow_tf32 = may_cut_float32(call, outcome);
}

CheckedCall DueCheck::describe(const CallTensors& tensors) const {
  const at::Tensor& weight = tensors.operands[kWeight];
  const Shape channels = {problem_.shape(kOutput)[1]};
  CheckedCall call{{problem_, {}, {}}, std::nullopt, current_place(device_), nullptr};
  Subject& subject = call.subject;
  subject.transforms = transforms_;
  for (Role role : kRoles) {
    const at::Tensor& tensor =
        (role == problem_.result() ? tensors.results : tensors.operands)[role];
    require_like(tensor, weight, problem_.shape(role));
    subject.data[role] = address(tensor);
    subject.layout.strides[role] = tensor.strides().vec();
  }
  if (tensors.bias.defined()) {
    require_like(tensors.bias, weight, channels);
    subject.bias = address(tensors.bias);
    subject.bias_stride = tensors.bias.stride(0);
  }
  // It goes with the filter's gradient, or with the input's where the filter is frozen.
  const Role last = tensors.results[kWeight].defined() ? kWeight : kInput;
  if (const at::Tensor& gradient = tensors.bias_gradient;
      gradient.defined() && problem_.result() == last) {
    require_like(gradient, weight, channels);
    call.bias_gradient = bias_gradient_of(subject, address(gradient), gradient.stride(0));
  }
  call.copy_operands = [this, &tensors](int64_t most_bytes) {
    std::map<std::string, at::Tensor> named;
    for (Role role : problem_.operands()) {
      named[role == kOutput ? "grad_output" : name_of(role)] = tensors.operands[role];
    }
    if (tensors.bias.defined()) named["bias"] = tensors.bias;
    return copies_of(named, most_bytes);
  };
  return call;
}

void DueCheck::carry_out(const CallTensors& tensors) const {
  try {
    const std::optional<size_t> logged =
        checker_->log_call(where_, device_ < 0 ? at::get_num_threads() : 0);
    const c10::DeviceGuard guard(tensors.operands[kWeight].device());
    if (is_capturing(device_)) throw Refused("it was captured into a CUDA graph");
    if (fused_) throw Refused("cuDNN fused it with a ReLU, and so never stored its own result");
    CheckedCall call = describe(tensors);
    if (logged) call.shared = shared_operands(tensors, problem_.pass);
    checker_->check(where_, call, logged);
  } catch (const std::exception& error) {
    const std::string reason = error.what();
    checker_->excuse(where_, reason.substr(0, reason.find('\n')));
  }
}

}  // namespace convscope
