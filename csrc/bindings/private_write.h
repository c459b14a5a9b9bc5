// Writes a file from inside a job, through a descriptor that the job can neither close nor reuse.
#pragma once

#include <pybind11/pybind11.h>

namespace convscope {

void bind_private_write(pybind11::module_& module);

}  // namespace convscope
