// How a job under `convscope run` ends: with time to save before SIGTERM.
//
// The handler is installed below Python, so the script still sees SIG_DFL and may set its own.
// Nothing here holds a descriptor, since the script may close and reuse any of them, and the
// deadline needs no GIL, since C code may hold that for hours.
#pragma once

#include <pybind11/pybind11.h>

namespace convscope {

void bind_sigterm(pybind11::module_& module);

}  // namespace convscope
