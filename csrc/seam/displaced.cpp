#include "seam/displaced.h"

namespace convscope {

c10::OperatorHandle aten_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

void DisplacedKernel::remember(const char* name, c10::DispatchKey key) {
  c10::SafeKernelFunction kernel = aten_operator(name).getComputedKernelForDispatchKey(key);
  // A kernel is known only by the file that registered it. PyTorch generates its own.
  for (const char* generated : {"/ATen/Register", "/generated/VariableType"}) {
    if (kernel.debug().find(generated) != std::string::npos) return;
  }
  kernel_ = new c10::SafeKernelFunction(std::move(kernel));
  alive_ = true;
}

bool DisplacedKernel::call_boxed(c10::DispatchKeySet keys, c10::Stack& stack) {
  try {
    kernel_->callBoxed(kernel_->opHandle(), keys, &stack);
    return true;
  } catch (const c10::Error&) {
    if (kernel_->opHandle().dumpState().find(origin()) != std::string::npos) throw;
    alive_ = false;
    return false;
  }
}

}  // namespace convscope
