// One of autograd's headers reaches this one, which declares every operator: 3,800 files, and a
// third of the slowest unit's time. It needs only tensors, as far as convscope knows torch.
#pragma once

#if CONVSCOPE_TORCH <= 214
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#else
#include_next <ATen/ATen.h>
#endif
