// torch's headers include cuda_runtime.h but use only its C API. The real one needs toolkit files
// that NVIDIA's wheels lack.
#pragma once

#include <cuda_runtime_api.h>
