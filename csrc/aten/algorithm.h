// Any way to run a problem on ATen tensors: a cuDNN algorithm, PyTorch's native kernel, or a route.
#pragma once

#include <c10/util/FunctionRef.h>

#include "aten/tensors.h"
#include "core/runner.h"

namespace convscope {

// Several threads may run it at once, each with the tensors' device current.
class Algorithm {
 public:
  virtual ~Algorithm() = default;

  // Returns a new tensor as PyTorch would: packed in the problem's layout, and alone in its
  // storage. Throws Refused if cuDNN declines, and whatever ATen throws.
  virtual at::Tensor run(const Tensors& tensors) const = 0;

  // The cuDNN algorithm, if that is all this is but for PyTorch's kernels for a bias.
  virtual const Runner* runner() const { return nullptr; }
  // What a workspace cap limits. The temporary tensors of routes and native kernels are not in it.
  virtual int64_t cudnn_workspace_bytes() const { return workspace_bytes.value_or(0); }

  AlgorithmId id;
  Notes notes = 0;
  std::optional<int64_t> workspace_bytes;
};

// With the kernels that PyTorch runs after cuDNN's: adds the bias to a forward's result, or sums
// its gradient.
void finish_bias_as_pytorch(const Tensors& tensors, Role role, const at::Tensor& result);

// Runs `work`, which runs an algorithm, and turns the ways in which that can fail into Refused.
void refusing_on_failure(c10::function_ref<void()> work);

}  // namespace convscope
