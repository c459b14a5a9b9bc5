// The text that NVRTC is given for one tile's kernel. Free of ATen.
#pragma once

#include "kernels/common/sources.h"

namespace convscope {

inline std::string implicit_gemm_source(const char* kernel, DType dtype) {
  return source_head(kernel, dtype) +
#include "implicit_gemm_kernels_source.inc"
      ;
}

}  // namespace convscope
