#include "aten/versions.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "core/errors.h"

namespace at::cuda {
// Each torch version has one of the two.
[[gnu::weak]] cublasContext* getCurrentCUDABlasHandle();
[[gnu::weak]] cublasContext* getCurrentCUDABlasHandle(bool setup);
}  // namespace at::cuda

#if CONVSCOPE_TORCH < 209
// There is no call yet that hands out a kernel. An operator's handle shows its table to friends,
// and every specialisation of this template is one.
template <>
class c10::TypedOperatorHandle<convscope::KeptKernel> {
 public:
  static KernelFunction kernel_of(const OperatorHandle& op, DispatchKey key) {
    return op.operatorDef_->op.lookup(DispatchKeySet(key));
  }
};
#endif

namespace convscope {
namespace {

template <class Context>
Switches::Depthwise depthwise_kernel_of(const Context& flags) {
  if constexpr (requires { flags.cudnnDepthwiseKernel(); }) {
    using Kernel = decltype(flags.cudnnDepthwiseKernel());
    if (flags.cudnnDepthwiseKernel() == Kernel::CUDNN) return Switches::Depthwise::Cudnn;
    if (flags.cudnnDepthwiseKernel() == Kernel::NATIVE) return Switches::Depthwise::Native;
  }
  return Switches::Depthwise::Auto;
}

}  // namespace

bool cpu_may_cut_float32() {
  if (std::getenv("ONEDNN_DEFAULT_FPMATH_MODE") || std::getenv("DNNL_DEFAULT_FPMATH_MODE"))
    return true;
#if CONVSCOPE_TORCH >= 210
  const auto precision =
      at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::CONV);
  return precision == at::Float32Precision::BF16 || precision == at::Float32Precision::TF32;
#elif CONVSCOPE_TORCH == 209
  const std::string precision = at::globalContext().float32Precision("mkldnn", "conv");
  return precision == "bf16" || precision == "tf32";
#else
  return false;
#endif
}

Switches current_switches() {
  const at::Context& flags = at::globalContext();
  return {flags.userEnabledCuDNN(), depthwise_kernel_of(flags)};
}

bool convolutions_allow_tf32() {
#if CONVSCOPE_TORCH >= 210
  return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV);
#elif CONVSCOPE_TORCH == 209
  return at::globalContext().allowTF32CuDNN("conv");
#else
  return at::globalContext().allowTF32CuDNN();
#endif
}

bool products_allow_reduced_precision(DType dtype) {
  const at::Context& flags = at::globalContext();
  const auto setting =
      dtype == DType::Float16 ? flags.allowFP16ReductionCuBLAS() : flags.allowBF16ReductionCuBLAS();
#if CONVSCOPE_TORCH >= 210
  return setting == at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
#else
  return setting;
#endif
}

cublasContext* current_blas_handle() {
#if CONVSCOPE_TORCH < 210
  at::globalContext().alertCuBLASConfigNotDeterministic();
#endif
  cublasContext* (*const older)() = at::cuda::getCurrentCUDABlasHandle;
  cublasContext* (*const newer)(bool) = at::cuda::getCurrentCUDABlasHandle;
  if (!older && !newer) throw Refused("this torch version does not share its cuBLAS handle");
  return older ? older() : newer(true);
}

#if CONVSCOPE_TORCH >= 209

struct KeptKernel::State {
  c10::OperatorHandle op;
  c10::SafeKernelFunction kernel;
};

KeptKernel::KeptKernel(const c10::OperatorHandle& op, c10::DispatchKey key)
    : state_(new State{op, op.getComputedKernelForDispatchKey(key)}),
      origin_(state_->kernel.debug()) {}

bool KeptKernel::call(c10::DispatchKeySet keys, c10::Stack& stack) const {
  try {
    state_->kernel.callBoxed(state_->op, keys, &stack);
    return true;
  } catch (const c10::Error&) {
    if (is_registered()) throw;
    return false;
  }
}

#else

struct KeptKernel::State {
  c10::OperatorHandle op;
  c10::KernelFunction kernel;
};

KeptKernel::KeptKernel(const c10::OperatorHandle& op, c10::DispatchKey key)
    : state_(new State{op, c10::TypedOperatorHandle<KeptKernel>::kernel_of(op, key)}) {
  // Each line reads "KEY: ORIGIN [HOW IT GOT THERE]".
  const std::string table = '\n' + op.dumpComputedTable(), start = c10::str('\n', key, ": ");
  const size_t first = table.find(start) + start.size();
  origin_ = table.substr(first, table.rfind(" [", table.find('\n', first)) - first);
}

bool KeptKernel::call(c10::DispatchKeySet keys, c10::Stack& stack) const {
  if (!is_registered()) return false;
  state_->kernel.callBoxed(state_->op, keys, &stack);
  return true;
}

#endif

KeptKernel::~KeptKernel() = default;

bool KeptKernel::is_registered() const {
  return state_->op.dumpState().find(origin_) != std::string::npos;
}

}  // namespace convscope
