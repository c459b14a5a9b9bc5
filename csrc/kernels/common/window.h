#pragma once

#include <ATen/ops/constant_pad_nd.h>

#include "aten/algorithm.h"

namespace convscope {

struct Extent {
  int64_t dim, start, length;
};

// The tensor over these extents, with zeros where they reach past its ends. A view if they do not.
inline at::Tensor window(at::Tensor tensor, const std::vector<Extent>& extents) {
  Shape padding(2 * tensor.dim(), 0);  // the last dimension first
  bool padded = false;
  for (const auto& [dim, start, length] : extents) {
    const int64_t size = tensor.size(dim);
    const int64_t first = std::clamp<int64_t>(start, 0, size);
    const int64_t inside = std::clamp<int64_t>(start + length, 0, size) - first;
    const int64_t before = std::clamp<int64_t>(-start, 0, length);
    tensor = tensor.narrow(dim, first, inside);
    padding[2 * (tensor.dim() - 1 - dim)] = before;
    padding[2 * (tensor.dim() - 1 - dim) + 1] = length - before - inside;
    padded |= inside != length;
  }
  return padded ? at::constant_pad_nd(tensor, padding) : tensor;
}

}  // namespace convscope
