// PyTorch's own kernels: what runs with cudnn.enabled = False, without touching that global flag.
#pragma once

#include "aten/algorithm.h"

namespace convscope {

std::unique_ptr<Algorithm> make_native(const Problem& problem);

}  // namespace convscope
