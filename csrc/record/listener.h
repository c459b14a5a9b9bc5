// Listens to libtorch_cuda's calls into cuDNN. It only reads, and once attached it stays.
#pragma once

#include <cstdint>
#include <string>

namespace convscope {

// Attaches on the first call. Returns why it could not, or nothing.
const std::string& attach_listener();

// Convolutions that PyTorch described to cuDNN while a block was open, yet outside the hook.
int64_t convolutions_outside_hook();

// Marks a PyTorch call that the hook knows of but does not observe.
class UnobservedCall {
 public:
  UnobservedCall();
  ~UnobservedCall();
  static bool running();
};

}  // namespace convscope
