// What Python needs of csrc/library.
#pragma once

#include <pybind11/pybind11.h>

namespace convscope {

void bind_library(pybind11::module_& module);

}  // namespace convscope
