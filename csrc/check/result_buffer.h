// Where one live check's kernels keep their marks, and leave their report for the host to find.
#pragma once

#include <memory>

#include "check/live_check_kernels.h"
#include "gpu/memory.h"

namespace convscope {

// On a GPU the report lies in pinned memory, so reading it takes no CUDA call: such a call could
// break another thread's graph capture. Nor does any of it come from PyTorch's allocator, which
// may be serving a graph's private pool. Result buffers are used again, and never freed.
struct ResultBuffer {
  // With a new ticket. It is lent again once dropped, so keep it until its kernels have reported.
  static std::shared_ptr<ResultBuffer> borrow(const Place& place);

  kernels::Marks* marks;
  kernels::Report* report;
  kernels::Bits ticket = 0;
};

}  // namespace convscope
