// Plans the reads that take tensors' fingerprints, and makes them where there is no GPU.
#pragma once

#include <array>
#include <optional>

#include "check/fingerprint_kernels.h"

namespace convscope {

// Of tensors of one type, with any strides. One with no elements is passed over. Nothing if one
// would take 2^31 reads.
std::optional<kernels::Fingerprinting> plan_fingerprints(
    const std::array<kernels::Tensor, kernels::kTensors>& tensors, int dtype);

void take_fingerprints_on_host(const kernels::Fingerprinting& plan);

}  // namespace convscope
