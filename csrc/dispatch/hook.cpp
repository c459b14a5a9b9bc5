#include "dispatch/hook.h"

#include <ATen/Context.h>
#include <ATen/ops/_convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/_convolution_ops.h>
#include <ATen/ops/add.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/convolution_backward_cuda_dispatch.h>
#include <ATen/ops/convolution_backward_ops.h>
#include <ATen/ops/convolution_ops.h>
#include <ATen/ops/cudnn_convolution_add_relu_cuda_dispatch.h>
#include <ATen/ops/cudnn_convolution_add_relu_ops.h>
#include <ATen/ops/cudnn_convolution_cuda_dispatch.h>
#include <ATen/ops/cudnn_convolution_ops.h>
#include <ATen/ops/cudnn_convolution_relu_cuda_dispatch.h>
#include <ATen/ops/cudnn_convolution_relu_ops.h>
#include <ATen/ops/cudnn_convolution_transpose_cuda_dispatch.h>
#include <ATen/ops/cudnn_convolution_transpose_ops.h>
#include <dlfcn.h>
#include <torch/library.h>

#include "aten/call_cache.h"
#include "aten/silence.h"
#include "aten/versions.h"
#include "dispatch/earlier_kernel.h"
#include "dispatch/graphs.h"
#include "dispatch/hooked_call.h"
#include "kernels/common/layouts.h"
#include "record/jump_slot.h"
#include "record/listener.h"

namespace convscope {
namespace {

using Gradients = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

constexpr const char* kRegisteredBy = "convscope's hook";

// Where the backend kernel leaves the call's context for the autograd kernel above it.
thread_local std::optional<CallContext>* context_for_tag = nullptr;

// For the CPU and for CUDA.
using EarlierKernels = std::array<EarlierKernel, 2>;
EarlierKernels earlier_forward, earlier_backward;
template <class Operator>
EarlierKernel earlier_direct;

c10::DispatchKeySet backend_keys(bool cuda) {
  return c10::DispatchKeySet(cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
}

void warn_if_bypassed(const EarlierKernel& kernel, const char* name) {
  if (!kernel.exists() || !first_time(name + kernel.origin())) return;
  TORCH_WARN("convscope: another library's kernel for ", name, " (", kernel.origin(),
             ") does not run where a force, ban or apply block chooses the algorithm.");
}

bool hook_is_idle() {
  if (block_is_open || capture_is_running) return UnobservedCall::running();
  return !rule_was_opened || UnobservedCall::running() || !(in_backward() || history_shows_rules());
}

void leave_for_tag(const CallContext& context) {
  if (context_for_tag && (context.layer || context.rules)) *context_for_tag = context;
}

StepHint forward_hint(const CallContext& context, const at::Tensor& input,
                      const at::Tensor& weight) {
  StepHint hint{in_backward(),
                c10::GradMode::is_enabled() && (input.requires_grad() || weight.requires_grad())};
  if (context.layer && !context.layer->owners.empty()) {
    hint.identity[0] = static_cast<int64_t>(context.layer->owners.front());
  } else if (weight.requires_grad() &&
             weight.is_leaf()) {  // a parameter, and not a copy made for this call
    hint.identity[0] = reinterpret_cast<intptr_t>(weight.unsafeGetTensorImpl());
  }
  std::copy_n(weight.sizes().begin(), std::min<int64_t>(weight.dim(), 5),
              hint.identity.begin() + 1);
  return hint;
}

// `stock` is the operator's own kernel. Where a rule runs the convolution instead, `finish`
// follows.
at::Tensor hooked_forward(const Arguments& arguments, const std::optional<at::Tensor>& bias,
                          const Settings& settings, bool benchmark,
                          c10::function_ref<at::Tensor()> stock,
                          c10::function_ref<void(at::Tensor&)> finish) {
  const at::Tensor &input = arguments.input, &weight = arguments.weight;
  const bool cuda = input.is_cuda();
  auto blocks = open_blocks();
  const auto find_context = [&] {
    return forward_context(
        blocks->rules, blocks->is_watched() || capture_is_running || needs_layer(blocks->rules));
  };
  CallContext context = find_context();
  if (!blocks->step_hooks.empty() &&
      tell_step_hooks(*blocks, context, forward_hint(context, input, weight), input)) {
    blocks = open_blocks();
    context = find_context();
  }
  const StepHint hint = forward_hint(context, input, weight);
  // Without the layer, which is looked for only under some blocks.
  place_in_step(context, forward_hint({}, input, weight), cuda ? input.get_device() : -1);
  leave_for_tag(context);
  const UnobservedCall inside;
  const std::vector<Call>& calls = cached_forward_calls(arguments, bias, settings);
  HookedCall hooked(*blocks, context, benchmark, hint);
  at::Tensor output;
  if (calls.empty()) {
    output = stock();
    hooked.count_unrecordable(input);
    return output;
  }
  output = hooked.try_forced(calls.front(), {input, weight, {}, bias.value_or(at::Tensor())});
  const bool was_forced = output.defined();
  if (!was_forced) hooked.run_stock(calls, [&] { output = stock(); });
  if (hooked.has_checks()) {
    hooked.check({{input, weight, {}}, {{{}, {}, output}}, bias.value_or(at::Tensor()), {}});
  }
  if (was_forced) finish(output);
  return output;
}

at::Tensor forward_kernel(const at::Tensor& input, const at::Tensor& weight,
                          const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                          c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                          bool transposed, c10::SymIntArrayRef output_padding, c10::SymInt groups,
                          bool benchmark, bool deterministic, bool cudnn_enabled, bool allow_tf32) {
  const bool cuda = input.is_cuda();
  const auto stock = [&] {
    const auto pytorch = [&] {
      return at::compositeexplicitautograd::_convolution_symint(
          input, weight, bias, stride, padding, dilation, transposed, output_padding, groups,
          benchmark, deterministic, cudnn_enabled, allow_tf32);
    };
    return earlier_forward[cuda].call_or(pytorch, backend_keys(cuda), input, weight, bias, stride,
                                         padding, dilation, transposed, output_padding, groups,
                                         benchmark, deterministic, cudnn_enabled, allow_tf32);
  };
  if (hook_is_idle()) return stock();
  const Settings settings{
      deterministic, allow_tf32, {cudnn_enabled, current_switches().depthwise_kernel}};
  return hooked_forward(
      {input, weight, stride, padding, dilation, transposed, output_padding, groups}, bias,
      settings, benchmark, stock,
      [&](at::Tensor&) { warn_if_bypassed(earlier_forward[cuda], "_convolution"); });
}

// One of the operators that call cuDNN themselves. `_convolution` uses two of them, unobserved.
template <class Operator, auto pytorch, class... Parameters>
at::Tensor direct_forward(const Arguments& arguments, const std::optional<at::Tensor>& bias,
                          const Settings& settings, bool benchmark,
                          c10::function_ref<void(at::Tensor&)> unfused_part,
                          const Parameters&... parameters) {
  const auto stock = [&] {
    return earlier_direct<Operator>.call_or([&] { return pytorch(parameters...); },
                                            backend_keys(true), parameters...);
  };
  if (hook_is_idle()) return stock();
  return hooked_forward(arguments, bias, settings, benchmark, stock, [&](at::Tensor& output) {
    warn_if_bypassed(earlier_direct<Operator>, Operator::name);
    const at::AutoDispatchBelowADInplaceOrView plain;
    if (unfused_part) unfused_part(output);
  });
}

const c10::SymInt kNoOutputPadding = 0;

at::Tensor cudnn_kernel(const at::Tensor& input, const at::Tensor& weight,
                        c10::SymIntArrayRef padding, c10::SymIntArrayRef stride,
                        c10::SymIntArrayRef dilation, c10::SymInt groups, bool benchmark,
                        bool deterministic, bool allow_tf32) {
  return direct_forward<at::_ops::cudnn_convolution, at::cuda::cudnn_convolution_symint>(
      {input, weight, stride, padding, dilation, false, {&kNoOutputPadding, 1}, groups}, {},
      {deterministic, allow_tf32, {}, Entry::Cudnn}, benchmark, nullptr,  //
      input, weight, padding, stride, dilation, groups, benchmark, deterministic, allow_tf32);
}

at::Tensor cudnn_transpose_kernel(const at::Tensor& input, const at::Tensor& weight,
                                  c10::SymIntArrayRef padding, c10::SymIntArrayRef output_padding,
                                  c10::SymIntArrayRef stride, c10::SymIntArrayRef dilation,
                                  c10::SymInt groups, bool benchmark, bool deterministic,
                                  bool allow_tf32) {
  return direct_forward<at::_ops::cudnn_convolution_transpose,
                        at::cuda::cudnn_convolution_transpose_symint>(
      {input, weight, stride, padding, dilation, true, output_padding, groups}, {},
      {deterministic, allow_tf32, {}, Entry::Cudnn}, benchmark, nullptr,  //
      input, weight, padding, output_padding, stride, dilation, groups, benchmark, deterministic,
      allow_tf32);
}

// A fused operator reads torch's flags, but for those that would keep it from cuDNN.
Settings fused_settings(Entry entry) {
  const Settings flags = Settings::current();
  return {flags.deterministic, flags.allow_tf32, {}, entry};
}

at::Tensor cudnn_relu_kernel(const at::Tensor& input, const at::Tensor& weight,
                             const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                             c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                             c10::SymInt groups) {
  return direct_forward<at::_ops::cudnn_convolution_relu, at::cuda::cudnn_convolution_relu_symint>(
      {input, weight, stride, padding, dilation, false, {&kNoOutputPadding, 1}, groups}, bias,
      fused_settings(Entry::CudnnRelu), at::globalContext().benchmarkCuDNN(),
      [](at::Tensor& output) { output.relu_(); },  //
      input, weight, bias, stride, padding, dilation, groups);
}

at::Tensor cudnn_add_relu_kernel(const at::Tensor& input, const at::Tensor& weight,
                                 const at::Tensor& addend, const std::optional<at::Scalar>& alpha,
                                 const std::optional<at::Tensor>& bias, c10::SymIntArrayRef stride,
                                 c10::SymIntArrayRef padding, c10::SymIntArrayRef dilation,
                                 c10::SymInt groups) {
  return direct_forward<at::_ops::cudnn_convolution_add_relu,
                        at::cuda::cudnn_convolution_add_relu_symint>(
      {input, weight, stride, padding, dilation, false, {&kNoOutputPadding, 1}, groups}, bias,
      fused_settings(Entry::CudnnAddRelu), at::globalContext().benchmarkCuDNN(),
      // Not add_, whose kernel a timed recording takes for the bias's.
      [&](at::Tensor& output) { at::add_out(output, output, addend, alpha.value_or(1)).relu_(); },
      input, weight, addend, alpha, bias, stride, padding, dilation, groups);
}

// The gradients that rules have made, by Role. Takes them out of the mask.
Tensors force_gradients(HookedCall& hooked, const std::vector<Call>& calls, Tensors operands,
                        std::array<bool, 3>& mask) {
  std::optional<SharedConversion> shared;
  if (calls.size() == 2) shared.emplace(operands[kOutput]);
  Tensors forced;
  for (const Call& call : calls) {
    const Role role = call.problem.result();  // its place in the mask too
    if (call.problem.has_bias())
      operands[kBias] = operands[kWeight].new_empty(call.problem.shape(kBias));
    forced[role] = hooked.try_forced(call, operands);
    if (!forced[role].defined()) continue;
    mask[role] = false;
    if (call.problem.has_bias()) mask[2] = false;
    forced[kBias] = operands[kBias];
  }
  return forced;
}

constexpr auto kCudaBackward = at::cuda::convolution_backward_symint;
constexpr auto kCpuBackward = at::compositeexplicitautograd::convolution_backward_symint;

// Inductor's C++ wrapper calls those two functions itself, and so no other library's kernel.
template <bool kFromDispatcher>
Gradients backward_kernel(const at::Tensor& grad_output, const at::Tensor& input,
                          const at::Tensor& weight, at::OptionalSymIntArrayRef bias_sizes,
                          c10::SymIntArrayRef stride, c10::SymIntArrayRef padding,
                          c10::SymIntArrayRef dilation, bool transposed,
                          c10::SymIntArrayRef output_padding, c10::SymInt groups,
                          std::array<bool, 3> mask) {
  const bool cuda = input.is_cuda();
  const auto stock = [&] {
    const auto pytorch = [&] {
      auto kernel = cuda ? kCudaBackward : kCpuBackward;
      if (!kFromDispatcher) kernel = cuda ? original<kCudaBackward> : original<kCpuBackward>;
      return kernel(grad_output, input, weight, bias_sizes, stride, padding, dilation, transposed,
                    output_padding, groups, mask);
    };
    if (!kFromDispatcher) return pytorch();
    return earlier_backward[cuda].call_or(pytorch, backend_keys(cuda), grad_output, input, weight,
                                          bias_sizes, stride, padding, dilation, transposed,
                                          output_padding, groups, mask);
  };
  if (hook_is_idle()) return stock();
  const auto blocks = open_blocks();
  const CallContext context = backward_context(blocks->rules, weight);
  if (!blocks->step_hooks.empty()) tell_step_hooks(*blocks, context, {.in_backward = true}, input);
  const UnobservedCall inside;  // or its plans would count as those of a fused operator
  if (!context.rules && blocks->recorders.empty() && !capture_is_running) return stock();
  leave_for_tag(context);
  const Arguments arguments{input,    weight,     stride,         padding,
                            dilation, transposed, output_padding, groups};
  const std::vector<Call>& calls = cached_backward_calls(arguments, grad_output, mask);
  HookedCall hooked(*blocks, context, at::globalContext().benchmarkCuDNN(), {.in_backward = true});

  Tensors forced;
  if (context.rules) forced = force_gradients(hooked, calls, {input, weight, grad_output}, mask);

  Gradients gradients;
  const bool any_forced = forced[kInput].defined() || forced[kWeight].defined();
  if (any_forced && kFromDispatcher)
    warn_if_bypassed(earlier_backward[cuda], "convolution_backward");
  if (any_forced && !mask[0] && !mask[1]) {
    if (mask[2]) {  // the filter is frozen
      c10::DimVector axes = {0};
      for (int64_t axis = 2; axis < grad_output.dim(); ++axis) axes.push_back(axis);
      std::get<2>(gradients) = grad_output.sum(axes);
    }
  } else {
    hooked.run_stock(any_forced ? cached_backward_calls(arguments, grad_output, mask) : calls,
                     [&] { gradients = stock(); });
  }
  if (forced[kInput].defined()) std::get<0>(gradients) = std::move(forced[kInput]);
  if (forced[kWeight].defined()) std::get<1>(gradients) = std::move(forced[kWeight]);
  if (forced[kBias].defined()) std::get<2>(gradients) = std::move(forced[kBias]);
  if (hooked.has_checks()) {
    const auto& [of_input, of_weight, of_bias] = gradients;
    hooked.check({{input, weight, grad_output}, {of_input, of_weight, {}}, {}, of_bias});
  }
  return gradients;
}

void tag_results(const at::Tensor& output, const CallContext& context) {
  tag_node_of(output, context);
}

// The gradients share one node, which only a double backward will run.
void tag_results(const Gradients& gradients, CallContext context) {
  context.second_order = true;
  const auto& [input, weight, bias] = gradients;
  tag_node_of(input.defined() ? input : weight.defined() ? weight : bias, context);
}

// A node does not exist yet when the backend kernel runs, so a second kernel, at the autograd key,
// tags it afterwards. PyTorch's own autograd kernel stays reachable under AutogradOther.
template <class Operator, class Schema = typename Operator::schema>
struct TaggingKernel;

template <class Operator, class Result, class... Parameters>
struct TaggingKernel<Operator, Result(Parameters...)> {
  static inline EarlierKernels earlier;

  static Result call(c10::DispatchKeySet keys, Parameters... parameters) {
    const auto pytorch = [&] {
      return Operator::redispatch(
          (keys & c10::after_autograd_keyset).add(c10::DispatchKey::AutogradOther), parameters...);
    };
    const auto stock = [&] {
      const bool cuda = keys.has_backend(c10::BackendComponent::CUDABit);
      return earlier[cuda].call_or(pytorch, keys, parameters...);
    };
    if (hook_is_idle()) return stock();
    std::optional<CallContext> context;
    struct Restore {
      std::optional<CallContext>* outer;
      ~Restore() { context_for_tag = outer; }
    } restore{std::exchange(context_for_tag, &context)};
    Result result = stock();
    if (context) tag_results(result, *context);
    // Under torch.func each level of grad comes through here, and makes a node of its own.
    if (context && restore.outer) *restore.outer = context;
    return result;
  }
};

template <class Operator, class Kernel>
void register_kernel(c10::DispatchKey key, Kernel kernel, EarlierKernel& earlier) {
  earlier.remember(Operator::name, key);
  (new torch::Library(torch::Library::IMPL, "aten", key, kRegisteredBy, 0))
      ->impl(Operator::name, kernel);
}

template <class Operator>
void register_tagging_kernel(bool cuda) {
  using Kernel = TaggingKernel<Operator>;
  register_kernel<Operator>(cuda ? c10::DispatchKey::AutogradCUDA : c10::DispatchKey::AutogradCPU,
                            TORCH_FN(Kernel::call), Kernel::earlier[cuda]);
}

template <class Operator, class Kernel>
void register_direct_kernel(Kernel kernel) {
  register_kernel<Operator>(c10::DispatchKey::CUDA, kernel, earlier_direct<Operator>);
}

void register_kernels() {
  SilentWarnings silent;  // the dispatcher gives notice that a kernel is being overridden
  for (const bool cuda : {false, true}) {
    const auto key = cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    register_kernel<at::_ops::_convolution>(key, TORCH_FN(forward_kernel), earlier_forward[cuda]);
    register_kernel<at::_ops::convolution_backward>(key, TORCH_FN(backward_kernel<true>),
                                                    earlier_backward[cuda]);
    register_tagging_kernel<at::_ops::convolution>(cuda);
    register_tagging_kernel<at::_ops::_convolution>(cuda);
    register_tagging_kernel<at::_ops::convolution_backward>(cuda);
  }
  register_direct_kernel<at::_ops::cudnn_convolution>(TORCH_FN(cudnn_kernel));
  register_direct_kernel<at::_ops::cudnn_convolution_transpose>(TORCH_FN(cudnn_transpose_kernel));
  register_direct_kernel<at::_ops::cudnn_convolution_relu>(TORCH_FN(cudnn_relu_kernel));
  register_direct_kernel<at::_ops::cudnn_convolution_add_relu>(TORCH_FN(cudnn_add_relu_kernel));
  register_tagging_kernel<at::_ops::cudnn_convolution>(true);
  register_tagging_kernel<at::_ops::cudnn_convolution_transpose>(true);
}

// The wrapper's shim lies in the same library as the function, and yet calls it through a slot.
template <auto Function>
void redirect_backward(const char* library) {
  Dl_info found;
  if (!dladdr(reinterpret_cast<void*>(Function), &found) || !found.dli_sname) return;
  redirect_import(library, found.dli_sname, reinterpret_cast<void*>(backward_kernel<false>),
                  reinterpret_cast<void**>(&original<Function>), /*is_own=*/true);
}

}  // namespace

void install_hook() {
  static std::once_flag once;
  std::call_once(once, [] {
    state_mutex();  // sets up the fork handlers
    attach_listener();
    register_kernels();
    redirect_backward<kCpuBackward>("/libtorch_cpu.so");
    redirect_backward<kCudaBackward>("/libtorch_cuda.so");
    listen_to_graphs();
  });
}

std::vector<std::string> overridden_kernels() {
  std::vector<std::string> found;
  for (const char* name : {at::_ops::_convolution::name, at::_ops::convolution_backward::name}) {
    const std::string state = aten_operator(name).dumpState();
    for (const char* device : {"CPU", "CUDA"}) {
      if (state.find(c10::str("\n", device, ": registered at ", kRegisteredBy)) == state.npos) {
        found.push_back(c10::str(name, " on ", device));
      }
    }
  }
  return found;
}

}  // namespace convscope
