#pragma once

#include <cstdint>

namespace convscope {

inline int64_t pieces_of(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }
inline int64_t rounded_up(int64_t length, int64_t step) { return pieces_of(length, step) * step; }

}  // namespace convscope
