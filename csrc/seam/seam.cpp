#include "seam/seam.h"

#include <ATen/Context.h>
#include <ATen/ops/_convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_backward_cuda_dispatch.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <torch/library.h>

#include "aten/call_cache.h"
#include "record/tap.h"
#include "seam/visit.h"

namespace convscope {
namespace {

using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// Where the backend kernel leaves the call's origin for the autograd kernel above it.
thread_local std::optional<Origin>* origin_for_tag = nullptr;

bool seam_is_idle() {
  if (any_block_open()) return UnobservedCall::running();
  return !any_rule_was_opened() || UnobservedCall::running() ||
         !(in_backward() || timeline_shows_rules());
}

void leave_for_tag(const Origin& origin) {
  if (origin_for_tag && (origin.layer || origin.rules)) *origin_for_tag = origin;
}

StepClue forward_clue(const Origin& origin, const at::Tensor& input, const at::Tensor& weight) {
  StepClue clue{in_backward(),
                c10::GradMode::is_enabled() && (input.requires_grad() || weight.requires_grad())};
  if (origin.layer && !origin.layer->owners.empty()) {
    clue.identity[0] = static_cast<int64_t>(origin.layer->owners.front());
  } else if (weight.requires_grad() &&
             weight.is_leaf()) {  // a parameter, and not a copy made for this call
    clue.identity[0] = reinterpret_cast<intptr_t>(weight.unsafeGetTensorImpl());
  }
  std::copy_n(weight.sizes().begin(), std::min<int64_t>(weight.dim(), 5),
              clue.identity.begin() + 1);
  return clue;
}

at::Tensor forward_kernel(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                          c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                          bool transposed, c10::SymIntArrayRef output_padding, c10::SymInt groups,
                          bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32) {
  const auto stock = [&] {
    return at::compositeexplicitautograd::_convolution_symint(
        input, weight, bias, stride, padding, dilation, transposed, output_padding, groups,
        benchmark, deterministic, cudnn_enabled, allow_tf32);
  };
  if (seam_is_idle()) return stock();
  const auto blocks = open_blocks();
  const Origin origin =
      forward_origin(blocks->rules, !blocks->recorders.empty() || needs_layer(blocks->rules));
  leave_for_tag(origin);
  const UnobservedCall inside;
  const std::vector<Call>& calls = cached_forward_calls(
      {input, weight, stride, padding, dilation, transposed, output_padding, groups}, bias,
      deterministic, allow_tf32);
  Visit visit(*blocks, origin, benchmark, forward_clue(origin, input, weight));
  at::Tensor output;
  if (calls.empty()) {
    output = stock();
    visit.count_unrecordable(input);
    return output;
  }
  output = visit.try_forced(calls.front(), input, weight, {});
  if (!output.defined()) {
    visit.run_stock(calls, [&] { output = stock(); });
  } else if (bias && bias->defined()) {
    output.add_(at::native::reshape_bias(output.dim(), *bias));
  }
  return output;
}

Gradients backward_kernel(const at::Tensor& grad_output, const at::Tensor& input,
                          const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                          c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                          c10::SymIntArrayRef dilation, bool transposed,
                          c10::SymIntArrayRef output_padding, c10::SymInt groups,
                          std::array<bool, 3> mask) {
  const auto stock = [&] {
    const auto kernel = input.is_cuda()
                            ? at::cuda::convolution_backward_symint
                            : at::compositeexplicitautograd::convolution_backward_symint;
    return kernel(grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed,
                  output_padding, groups, mask);
  };
  if (seam_is_idle()) return stock();
  const auto blocks = open_blocks();
  const Origin origin = backward_origin(blocks->rules, weight);
  if (!origin.rules && blocks->recorders.empty()) return stock();
  leave_for_tag(origin);
  const UnobservedCall inside;
  const Arguments arguments{input,    weight,     stride,         padding,
                            dilation, transposed, output_padding, groups};
  const std::vector<Call>& calls = cached_backward_calls(arguments, grad_output, mask[0], mask[1]);
  Visit visit(*blocks, origin, at::globalContext().benchmarkCuDNN(), {.in_backward = true});

  // Both passes read the gradient, so bring it into their layout once.
  at::Tensor grad = grad_output;
  if (origin.rules && calls.size() == 2 && calls[0].problem.rank > 1 && calls[0].uses_cudnn() &&
      calls[0].problem.channels_last == calls[1].problem.channels_last) {
    grad = grad.contiguous(memory_format(grad.dim(), calls[0].problem.channels_last));
  }
  Tensors forced;
  for (const Call& call : calls) {
    const Role role = call.problem.result();  // its place in the mask too
    forced[role] = visit.try_forced(call, input, weight, grad);
    mask[role] = !forced[role].defined();
  }

  Gradients gradients;
  const bool any_forced = forced[kInput].defined() || forced[kWeight].defined();
  if (any_forced && !mask[0] && !mask[1]) {
    if (mask[2]) {
      c10::DimVector axes = {0};
      for (int64_t axis = 2; axis < grad_output.dim(); ++axis) axes.push_back(axis);
      std::get<2>(gradients) = grad_output.sum(axes);
    }
  } else {
    visit.run_stock(
        any_forced ? cached_backward_calls(arguments, grad_output, mask[0], mask[1]) : calls,
        [&] { gradients = stock(); });
  }
  if (forced[kInput].defined()) std::get<0>(gradients) = std::move(forced[kInput]);
  if (forced[kWeight].defined()) std::get<1>(gradients) = std::move(forced[kWeight]);
  return gradients;
}

void tag_results(const at::Tensor& output, const Origin& origin) { tag_node_of(output, origin); }

// The gradients share one node, which only a double backward will run.
void tag_results(const Gradients& gradients, Origin origin) {
  origin.second_order = true;
  const auto& [input, weight, bias] = gradients;
  tag_node_of(input.defined() ? input : weight.defined() ? weight : bias, origin);
}

// A node does not exist yet when the backend kernel runs, so a second kernel, at the autograd key,
// tags it afterwards. PyTorch's own autograd kernel stays reachable under AutogradOther.
template <class Operator, class Schema = typename Operator::schema>
struct TaggingKernel;

template <class Operator, class Result, class... Parameters>
struct TaggingKernel<Operator, Result(Parameters...)> {
  static Result call(c10::DispatchKeySet keys, Parameters... parameters) {
    keys = (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther);
    if (seam_is_idle()) return Operator::redispatch(keys, parameters...);
    std::optional<Origin> origin;
    struct Restore {
      std::optional<Origin>* outer;
      ~Restore() { origin_for_tag = outer; }
    } restore{std::exchange(origin_for_tag, &origin)};
    Result result = Operator::redispatch(keys, parameters...);
    if (origin) tag_results(result, *origin);
    return result;
  }
};

// Swallows the dispatcher's notice that a kernel is being overridden.
struct SilentWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

void register_kernels() {
  SilentWarnings silent;
  const c10::WarningUtils::WarningHandlerGuard guard(&silent);
  const auto library = [](c10::DispatchKey key) {
    return new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  };
  for (auto key : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    library(key)
        ->impl("_convolution", TORCH_FN(forward_kernel))
        .impl("convolution_backward", TORCH_FN(backward_kernel));
  }
  for (auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradCUDA}) {
    library(key)
        ->impl("convolution", TORCH_FN(TaggingKernel<at::_ops::convolution>::call))
        .impl("_convolution", TORCH_FN(TaggingKernel<at::_ops::_convolution>::call))
        .impl("convolution_backward",
              TORCH_FN(TaggingKernel<at::_ops::convolution_backward>::call));
  }
}

}  // namespace

void install_seam() {
  static std::once_flag once;
  std::call_once(once, [] {
    state_mutex();  // sets up the fork handlers
    attach_tap();
    register_kernels();
  });
}

}  // namespace convscope
