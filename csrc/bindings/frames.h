// Finds the running layer by reading the Python stack, so the model needs no hooks.
#pragma once

#include <pybind11/pybind11.h>

namespace convscope {

// `classify(code)` says what a function is: 0 for nothing special, 1 if its `self` is a running
// module, 2 for generated code. `describe(modules)` gets the running modules, innermost first,
// and returns (name, model class, compiled, replica). Both are asked once and their answers are
// kept.
void watch_python_frames(pybind11::object classify, pybind11::object describe,
                         pybind11::object set_eval_frame);

// For when a model has changed, so that the names that were kept may no longer hold.
void forget_layers();

}  // namespace convscope
