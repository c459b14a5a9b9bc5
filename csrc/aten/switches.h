// The flags with which users steer PyTorch towards cuDNN or away from it. They are no part of a
// problem, since they change who runs it and not what it is. Free of ATen.
#pragma once

#include "cudnn/policy.h"

namespace convscope {

struct Switches {
  enum class Depthwise : char { Auto, Cudnn, Native };

  bool cudnn_enabled = true;
  Depthwise depthwise_kernel = Depthwise::Auto;

  // Why cuDNN must not run this problem; empty if it may.
  std::string veto(const Problem& problem) const {
    if (!cudnn_enabled) return "torch.backends.cudnn.enabled is off";
    const bool kept_native = depthwise_kernel == Depthwise::Native && reads_depthwise_flag(problem);
    return kept_native ? "torch.backends.cudnn.depthwise_kernel is 'native'" : "";
  }
};

inline const char* name_of(Switches::Depthwise kernel) {
  return std::array{"auto", "cudnn", "native"}[static_cast<size_t>(kernel)];
}

}  // namespace convscope
