// Buys time to save a recording before SIGTERM ends the process.
//
// The handler is installed below Python, so the script still sees SIG_DFL and may set its own, and
// it works while the main thread is stuck in a C call.
#pragma once

#include <pybind11/pybind11.h>

namespace convscope {

void bind_sigterm(pybind11::module_& module);

}  // namespace convscope
