// A problem in cuDNN's terms. cuDNN knows only y = conv(x, w) and its two gradients, so a
// transposed layer swaps x with y, and its forward pass is cuDNN's backward-data.
#pragma once

#include <cudnn.h>

#include "core/problem.h"

namespace convscope {

enum class Operation { Forward, BackwardData, BackwardFilter };

inline Operation operation_of(const Problem& p) {
  if (p.pass == Pass::BackwardFilter) return Operation::BackwardFilter;
  return (p.pass == Pass::Forward) != (p.transposed != 0) ? Operation::Forward
                                                          : Operation::BackwardData;
}

inline Role x_role(const Problem& p) { return p.transposed ? kOutput : kInput; }
inline Role y_role(const Problem& p) { return p.transposed ? kInput : kOutput; }

inline cudnnDataType_t data_type(DType dtype) {
  constexpr cudnnDataType_t types[] = {CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16,
                                       CUDNN_DATA_DOUBLE};
  return types[static_cast<size_t>(dtype)];
}

inline cudnnDataType_t compute_type(DType dtype) {
  return dtype == DType::Float64 ? CUDNN_DATA_DOUBLE : CUDNN_DATA_FLOAT;
}

// Scaling factors, in the compute type.
inline const void* scale_factor(DType dtype, int zero_or_one) {
  static constexpr float floats[] = {0, 1};
  static constexpr double doubles[] = {0, 1};
  if (dtype == DType::Float64) return &doubles[zero_or_one];
  return &floats[zero_or_one];
}

}  // namespace convscope
