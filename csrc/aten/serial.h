#pragma once

#include <atomic>
#include <cstdint>

namespace convscope {

// Names an object for the life of the process, which its address does not. Zero names none.
using Serial = uint64_t;

inline Serial next_serial() {
  static std::atomic<Serial> last = 0;
  return ++last;
}

}  // namespace convscope
