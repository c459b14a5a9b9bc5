#include "dispatch/earlier_kernel.h"

namespace convscope {

c10::OperatorHandle aten_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

void EarlierKernel::remember(const char* name, c10::DispatchKey key) {
  auto kernel = std::make_unique<KeptKernel>(aten_operator(name), key);
  // A kernel is known only by the file that registered it. PyTorch generates its own.
  for (const char* generated : {"/ATen/Register", "/generated/VariableType"}) {
    if (kernel->origin().find(generated) != std::string::npos) return;
  }
  kernel_ = kernel.release();
  alive_ = true;
}

bool EarlierKernel::call_boxed(c10::DispatchKeySet keys, c10::Stack& stack) {
  if (kernel_->call(keys, stack)) return true;
  alive_ = false;
  return false;
}

}  // namespace convscope
