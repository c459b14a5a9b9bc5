// What differs between torch versions. The rest of the C++ is written against these.
#pragma once

#include "aten/switches.h"

struct cublasContext;

namespace convscope {

Switches current_switches();
bool convolutions_allow_tf32();
// torch.backends.cuda.matmul.allow_*_reduced_precision_reduction, for a half type.
bool products_allow_reduced_precision(DType dtype);

cublasContext* current_blas_handle();  // throws Refused

}  // namespace convscope
