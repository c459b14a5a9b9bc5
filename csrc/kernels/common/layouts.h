// Changes of layout, with our own kernel.
#pragma once

#include "aten/tensors.h"

namespace convscope {

// The tensor in this layout, and on a vector; itself, if it is so already. It gets `shape`: sizes
// beyond its own first two are filled with zeros, and those short of them are cut off. A bias is
// added along the channels, in place if the tensor needs no copy.
at::Tensor laid_out(const at::Tensor& tensor, bool channels_last, at::IntArrayRef shape,
                    const at::Tensor& bias = {});

inline at::Tensor laid_out(const at::Tensor& tensor, bool channels_last) {
  return laid_out(tensor, channels_last, tensor.sizes());
}

std::vector<std::string> transpose_sources(DType dtype);

// While this lives, a copy that laid_out makes of the tensor on this thread is kept and used again.
// That is how a backward's two passes share one conversion of the output's gradient.
class SharedConversion {
 public:
  explicit SharedConversion(const at::Tensor& tensor);
  SharedConversion(const SharedConversion&) = delete;
  ~SharedConversion();

  // The place of the copy, which may be empty. Null if the tensor is another.
  static at::Tensor* copy_of(const at::Tensor& tensor);

 private:
  at::Tensor tensor_, copy_;
  SharedConversion* outer_;
};

}  // namespace convscope
