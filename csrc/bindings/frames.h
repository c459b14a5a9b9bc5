// Finds the running layer by reading the Python stack, so the model needs no hooks.
#pragma once

#include <pybind11/pybind11.h>

#include "record/step_hook.h"

namespace convscope {

// `classify(code)` says what a function is: 0 for nothing special, 1 if its `self` is a running
// module, 2 for generated code, 3 for a compiler at work. `describe(modules)` gets the running
// modules, innermost first, or None in generated code, and returns a RunningLayer
// (python/convscope/native/layers.py). Both are asked once and their answers are kept.
void watch_python_frames(pybind11::object classify, pybind11::object describe,
                         pybind11::object set_eval_frame);

// None if it has no value. Python's own `f_locals` would copy them all, and a compiled function has
// hundreds.
pybind11::object variable_of(const pybind11::object& frame, const pybind11::str& name);

// From within an operator, with the GIL held. The hook may be empty, or may empty itself.
void call_hook(pybind11::object hook, const pybind11::object& argument);

// `hook` is touched only under the GIL. The last reference to a step hook may go on any thread, so
// closing it must empty the hook.
struct PythonStepHook final : StepHook {
  explicit PythonStepHook(pybind11::object function) : hook(std::move(function)) {}
  void step_begins(const StepStart& start) override;

  pybind11::object hook;
};

// For when a model has changed, so that the names that were kept may no longer hold.
void forget_layers();

}  // namespace convscope
