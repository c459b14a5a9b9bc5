// A cuDNN algorithm, on ATen tensors.
#pragma once

#include "aten/algorithm.h"

namespace convscope {

std::unique_ptr<Algorithm> wrap_runner(const Problem& problem, std::unique_ptr<Runner> runner);

}  // namespace convscope
