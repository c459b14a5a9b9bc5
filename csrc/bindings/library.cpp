#include "bindings/library.h"

#include "library/ending.h"
#include "library/rules.h"

// library/startup.cpp looks for it.
extern "C" void convscope_python_is_here() {}

namespace convscope {

void bind_library(pybind11::module_& module) {
  using pybind11::arg;
  module.def("fail_unless_failed", fail_unless_failed, arg("status"), arg("message"))
      .def(
          "pass_to_forks", [](Rule& rule) { rule.passes_to_forks = true; }, arg("rule"))
      .def("rule_json", [](const Rule& rule) { return rule_to_json(rule).text(); }, arg("rule"));
}

}  // namespace convscope
