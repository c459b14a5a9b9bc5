// The arithmetic that every kernel's plan needs. Free of ATen.
#pragma once

#include <bit>
#include <cstdint>

#include "core/rounding.h"
#include "kernels/common/element_kernels.h"

namespace convscope {

inline elements::Divisor divisor_of(int64_t value) {
  const int shift = 31 + std::bit_width<uint64_t>(value - 1);
  return {static_cast<int>(value), shift,
          static_cast<unsigned>(pieces_of(int64_t{1} << shift, value))};
}

}  // namespace convscope
