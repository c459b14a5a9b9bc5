// The dispatcher keeps one kernel for each operator and key. If another library had put its own
// where ours now stands, ours calls on to it, so that it runs whenever it would have without us.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aten/versions.h"

namespace convscope {

class EarlierKernel {
 public:
  // Call this just before registering ours. It keeps nothing if the kernel there is PyTorch's own.
  void remember(const char* name, c10::DispatchKey key);

  bool exists() const { return alive_; }
  const std::string& origin() const { return kernel_->origin(); }

  // `stock` runs instead if there is no such kernel, or its library has since been unloaded.
  template <class Stock, class... Arguments>
  auto call_or(Stock stock, c10::DispatchKeySet keys, const Arguments&... arguments) {
    if (!alive_) return stock();
    c10::Stack stack = c10::impl::boxArgs<const Arguments&...>(arguments...);
    return call_boxed(keys, stack) ? c10::impl::PopResult<decltype(stock())>::call(stack) : stock();
  }

 private:
  bool call_boxed(c10::DispatchKeySet keys, c10::Stack& stack);

  KeptKernel* kernel_ = nullptr;  // never freed, like our own kernels
  std::atomic<bool> alive_ = false;
};

c10::OperatorHandle aten_operator(const char* name);

}  // namespace convscope
