#pragma once

#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <algorithm>
#include <stdexcept>
#include <string>

namespace convscope {

// This algorithm did not run this problem. Another may be tried.
struct Refused : std::runtime_error {
  // Only the first is a fact about the algorithm. The others may be one bad moment.
  enum class Cause { Unsupported, Fault, OutOfMemory };

  explicit Refused(const std::string& reason, Cause why = Cause::Unsupported)
      : std::runtime_error(reason), cause(why) {}

  bool is_lasting() const { return cause == Cause::Unsupported; }

  Cause cause;
};

// Gathers the refusals of a search: the first reason, and whether any of them may pass.
class Refusals {
 public:
  void add(const Refused& refusal) {
    if (reason_.empty()) reason_ = refusal.what();
    cause_ = std::max(cause_, refusal.cause);
  }
  Refused verdict() const {
    return Refused(reason_.empty() ? "cuDNN has no such algorithm for it" : reason_, cause_);
  }

 private:
  std::string reason_;
  Refused::Cause cause_ = Refused::Cause::Unsupported;
};

// A CUDA call failed. The context may be poisoned.
struct DeviceFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(cudnnStatus_t status, const char* step);  // throws Refused, with cuDNN's reason
void check(cudaError_t status, const char* step);    // throws DeviceFault

}  // namespace convscope
