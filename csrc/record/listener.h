// Listens to libtorch_cuda's calls into cuDNN. It only reads, and once attached it stays.
#pragma once

#include <cstdint>
#include <string>

namespace convscope {

// Attaches on the first call. Returns why it could not, or nothing.
const std::string& attach_tap();

// Convolutions that PyTorch described to cuDNN while a block was open, yet outside the seam.
int64_t convolutions_outside_seam();

// Marks a PyTorch call that the seam knows of but does not observe.
class UnobservedCall {
 public:
  UnobservedCall();
  ~UnobservedCall();
  static bool running();
};

}  // namespace convscope
