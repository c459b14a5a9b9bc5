#include "aten/versions.h"

#include <ATen/Context.h>

#include "core/errors.h"

namespace at::cuda {
// Each torch version has one of the two.
[[gnu::weak]] cublasContext* getCurrentCUDABlasHandle();
[[gnu::weak]] cublasContext* getCurrentCUDABlasHandle(bool setup);
}  // namespace at::cuda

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

Switches current_switches() {
  const at::Context& flags = at::globalContext();
  return {flags.userEnabledCuDNN(), depthwise_kernel_of(flags)};
}

bool convolutions_allow_tf32() { return at::globalContext().allowTF32CuDNN(at::Float32Op::CONV); }

bool products_allow_reduced_precision(DType dtype) {
  const at::Context& flags = at::globalContext();
  return (dtype == DType::Float16 ? flags.allowFP16ReductionCuBLAS()
                                  : flags.allowBF16ReductionCuBLAS()) ==
         at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK;
}

cublasContext* current_blas_handle() {
  cublasContext* (*const older)() = at::cuda::getCurrentCUDABlasHandle;
  cublasContext* (*const newer)(bool) = at::cuda::getCurrentCUDABlasHandle;
  if (!older && !newer) throw Refused("this torch version does not share its cuBLAS handle");
  return older ? older() : newer(true);
}

}  // namespace convscope
