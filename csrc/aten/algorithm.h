// Any way to run a problem on ATen tensors: a cuDNN algorithm, PyTorch's native kernel, or a route.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/problem.h"
#include "core/runner.h"

namespace convscope {

// By Role, in the shapes of the lifted problem, with any strides. The result's place is ignored.
using Tensors = std::array<at::Tensor, 3>;

// One thread at a time may use it, with the tensors' device current.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  // Returns a new tensor, packed in the problem's layout. Throws Refused if cuDNN declines.
  virtual at::Tensor run(const Tensors& tensors) const = 0;

  // The cuDNN algorithm, if that is all this is.
  virtual const Runner* runner() const { return nullptr; }
  // What a workspace cap limits. The temporary tensors of routes and native kernels are not in it.
  virtual int64_t cudnn_workspace_bytes() const { return workspace_bytes.value_or(0); }

  std::string id;
  std::string backend;
  Notes notes = 0;
  std::optional<int64_t> workspace_bytes;
};

at::MemoryFormat memory_format(int64_t dims, bool channels_last);
at::ScalarType scalar_type(DType dtype);

// An uninitialised tensor for this role in a lifted problem.
at::Tensor empty_for(const Problem& problem, Role role, const at::TensorOptions& options);
// The tensor in this format, at an address with this alignment, copied only if it must be.
at::Tensor aligned(const at::Tensor& tensor, at::MemoryFormat format, int64_t alignment);
// The tensor with exactly the packed strides of this layout, copied only if it must be.
at::Tensor packed(const at::Tensor& tensor, bool channels_last);
at::TensorOptions options_of(const Problem& problem, const Tensors& tensors);

std::unique_ptr<Algorithm> wrap_runner(const Problem& problem, std::unique_ptr<Runner> runner);

}  // namespace convscope
