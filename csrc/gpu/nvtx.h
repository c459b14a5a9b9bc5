#pragma once

#include <nvtx3/nvToolsExt.h>

#include <string>

namespace convscope {

// A named range on this thread, for Nsight Systems and Nsight Compute.
class NvtxRange {
 public:
  explicit NvtxRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
  NvtxRange(const NvtxRange&) = delete;
  ~NvtxRange() { nvtxRangePop(); }
};

}  // namespace convscope
