// Making and laying out the tensors that algorithms work on.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/problem.h"
#include "gpu/memory.h"

namespace convscope {

// By Role, in the shapes of the lifted problem, with any strides. The result's place is ignored.
// If the problem has a bias, the last is that bias, or a packed tensor to take its gradient.
using Tensors = std::array<at::Tensor, 4>;

at::MemoryFormat memory_format(int64_t dims, bool channels_last);
at::ScalarType scalar_type(DType dtype);
std::optional<DType> dtype_of(const at::Tensor& tensor);
at::TensorOptions options_of(const Problem& problem, const Tensors& tensors);

// Algorithms take all their uninitialised memory from these three, so that a check can watch it.
at::Tensor uninitialised(at::IntArrayRef shape, const at::TensorOptions& options,
                         bool channels_last = false);
at::Tensor empty_for(const Problem& problem, Role role, const at::TensorOptions& options);
at::Tensor scratch_bytes(int64_t bytes, at::Device device);

// While this lives, that memory is filled with NaN and set between guard bytes, on this thread.
class MemoryWatch {
 public:
  explicit MemoryWatch(Place place);
  MemoryWatch(const MemoryWatch&) = delete;
  ~MemoryWatch();

  at::Tensor allocate(at::IntArrayRef shape, const at::TensorOptions& options, bool channels_last);
  bool guards_held();

 private:
  Place place_;
  std::vector<std::shared_ptr<GuardedBuffer>> buffers_;
  bool held_ = true;
};

// The tensor in this format, at an address with this alignment, copied only if it must be.
at::Tensor aligned(const at::Tensor& tensor, at::MemoryFormat format, int64_t alignment);
// The tensor with exactly the packed strides of this layout, copied only if it must be.
at::Tensor packed(const at::Tensor& tensor, bool channels_last);
// Likewise, and as a new tensor would be: compiled code counts on a result's alignment, and a
// slice would keep its whole storage alive.
at::Tensor as_if_new(const at::Tensor& tensor, bool channels_last);

// For asking PyTorch questions that read sizes and strides only. It must not be read.
at::Tensor stand_in(at::IntArrayRef sizes, at::IntArrayRef strides, const at::Tensor& like);

}  // namespace convscope
