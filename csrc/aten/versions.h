// What differs between torch versions. The rest of the C++ is written against these.
#pragma once

#include <c10/core/DispatchKeySet.h>

#include <memory>

#include "aten/switches.h"

struct cublasContext;
namespace c10 {
struct IValue;
class OperatorHandle;
}  // namespace c10

namespace convscope {

bool cpu_may_cut_float32();  // to TF32 or bfloat16, in oneDNN's convolutions
Switches current_switches();
bool convolutions_allow_tf32();
// torch.backends.cuda.matmul.allow_*_reduced_precision_reduction, for a half type.
bool products_allow_reduced_precision(DType dtype);

// Throws Refused, or what PyTorch's own products would under use_deterministic_algorithms.
cublasContext* current_blas_handle();

// The kernel that an operator has for a key now, which can still be called once it is overridden.
class KeptKernel {
 public:
  KeptKernel(const c10::OperatorHandle& op, c10::DispatchKey key);
  ~KeptKernel();

  const std::string& origin() const { return origin_; }  // "registered at FILE:LINE"
  // Returns false, and leaves the stack alone, if its library has since been unloaded.
  bool call(c10::DispatchKeySet keys, std::vector<c10::IValue>& stack) const;

 private:
  struct State;
  bool is_registered() const;

  std::unique_ptr<State> state_;
  std::string origin_;
};

}  // namespace convscope
