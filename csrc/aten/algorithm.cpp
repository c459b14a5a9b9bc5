#include "aten/algorithm.h"

#include <ATen/native/ConvUtils.h>
#include <ATen/ops/sum.h>

#include "core/errors.h"

namespace convscope {

void finish_bias_as_pytorch(const Tensors& tensors, Role role, const at::Tensor& result) {
  at::Tensor bias = tensors[kBias];
  if (role == kOutput) {
    result.add_(at::native::reshape_bias(result.dim(), bias));
    return;
  }
  c10::DimVector axes = {0};
  for (int64_t axis = 2; axis < result.dim(); ++axis) axes.push_back(axis);
  at::sum_out(bias, tensors[kOutput], axes);
}

void refusing_on_failure(c10::function_ref<void()> work) {
  try {
    work();
  } catch (const c10::OutOfMemoryError&) {
    throw Refused("out of memory", Refused::Cause::OutOfMemory);
  } catch (const c10::Error& error) {
    throw Refused(error.msg().substr(0, error.msg().find('\n')), Refused::Cause::Fault);
  } catch (const DeviceFault& fault) {
    throw Refused(fault.what(), Refused::Cause::Fault);
  }
}

}  // namespace convscope
