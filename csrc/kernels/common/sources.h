// The text that NVRTC is given for the routes' kernels. Free of ATen.
#pragma once

#include <string>

#include "core/problem.h"

namespace convscope {

inline std::string element_source(DType dtype) {
  constexpr const char* types[] = {"FLOAT32", "FLOAT16", "BFLOAT16", "FLOAT64"};
  return std::string("#define CONVSCOPE_") + types[static_cast<size_t>(dtype)] + '\n' +
#include "element_kernels_source.inc"
      ;
}

// A source holds one kernel, so that nobody waits for the others, and many cores can share the
// work. Its name is defined as itself, for the #ifdef around it.
inline std::string source_head(const std::string& kernel, DType dtype) {
  return "#define " + kernel + ' ' + kernel + '\n' + element_source(dtype);
}

inline std::string layout_or_bias_source(const char* kernel, DType dtype) {
  return source_head(kernel, dtype) +
#include "bias_kernels_source.inc"
#include "transpose_kernels_source.inc"
      ;
}

}  // namespace convscope
