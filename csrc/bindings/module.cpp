// No tensor crosses this boundary, so it needs neither ATen's headers nor libtorch_python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "algorithms/bench.h"
#include "bindings/frames.h"
#include "bindings/private_write.h"
#include "bindings/sigterm.h"
#include "core/graph.h"
#include "core/policy.h"
#include "record/tap.h"
#include "seam/blocks.h"
#include "seam/seam.h"

namespace pybind11::detail {

// Results arrive in Python as dictionaries and lists.
template <>
struct type_caster<convscope::Json> {
  static constexpr auto name = const_name("object");
  static handle cast(const convscope::Json& json, return_value_policy, handle) {
    const object text = bytes(json.text()).attr("decode")("utf-8", "replace");
    return module_::import("json").attr("loads")(text).release();
  }
};

}  // namespace pybind11::detail

namespace convscope {
namespace {

namespace py = pybind11;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

template <class Block>
void bind_opening(py::class_<Block, std::shared_ptr<Block>>& block) {
  block.def("open", [](const std::shared_ptr<Block>& self) { open_block(self); })
      .def("close", [](const std::shared_ptr<Block>& self) { close_block(self); });
}

void bind_recorder(py::module_& module) {
  py::class_<Recorder, std::shared_ptr<Recorder>> recorder(module, "Recorder");
  recorder
      .def(
          py::init([](ModelNames names, std::optional<int64_t> steps, std::optional<double> seconds,
                      bool follow_picks, bool follow_calls, bool nvtx, bool keep_cudnn_json) {
            return std::make_shared<Recorder>(RecorderOptions{std::move(names), steps, seconds,
                                                              follow_picks, follow_calls, nvtx,
                                                              keep_cudnn_json});
          }),
          py::arg("names"), py::arg("steps"), py::arg("seconds"), py::arg("follow_picks"),
          py::arg("follow_calls"), py::arg("nvtx"), py::arg("keep_cudnn_json"))
      .def("snapshot_json",
           [](const Recorder& self) {
             Json json;
             {
               const py::gil_scoped_release released;
               json = self.to_json();
             }
             return py::bytes(json.text());
           })
      .def("finished", &Recorder::finished)
      .def("row_count", &Recorder::row_count)
      .def("snapshot", &Recorder::to_json, WithoutGil());
  bind_opening(recorder);
}

void bind_rule(py::module_& module) {
  py::class_<Rule, std::shared_ptr<Rule>> rule(module, "Rule");
  rule.def(py::init([](const std::string& kind) {
        auto made = std::make_shared<Rule>();
        made->kind = kind == "force" ? Rule::Kind::Force
                     : kind == "ban" ? Rule::Kind::Ban
                                     : Rule::Kind::Apply;
        return made;
      }))
      .def_readwrite("names", &Rule::names)
      .def_readwrite("patterns", &Rule::patterns)
      .def_readwrite("pattern_elements", &Rule::pattern_elements)
      .def_readwrite("passes", &Rule::passes)
      .def_readwrite("selectors", &Rule::selectors)
      .def_readwrite("max_workspace", &Rule::max_workspace)
      .def_readwrite("fallback", &Rule::fallback)
      .def_readwrite("check", &Rule::check)
      .def("add_problem", [](Rule& self, const Problem& p) { self.problems.insert(scope_key(p)); })
      .def("add_device", [](Rule& self, const std::string& device) { self.picks[device]; })
      .def("add_pick",
           [](Rule& self, const std::string& device, const Problem& problem,
              const std::optional<std::string>& layer, const std::string& algorithm) {
             Pick& pick = self.picks[device][pick_key(problem)];
             (layer ? pick.by_layer[*layer] : pick.algorithm) = algorithm;
             self.picks_name_layers |= layer.has_value();
           })
      .def("met_convolution", [](const Rule& self) { return self.met_convolution.load(); })
      .def("patterns_matched",
           [](const Rule& self) {
             return std::vector<bool>(self.patterns_matched.begin(), self.patterns_matched.end());
           })
      .def("problem_matched", [](const Rule& self) { return self.problem_matched.load(); })
      .def("unseen", [](const Rule& self) {
        const std::lock_guard lock(state_mutex());
        std::vector<Json> problems;
        for (const auto& entry : self.unseen) problems.push_back(entry.first.to_json());
        return Json(problems);
      });
  bind_opening(rule);
}

void bind_bench(py::module_& module) {
  py::class_<Bench>(module, "Bench")
      .def(py::init<const Problem&, int>())
      .def("backend", &Bench::backend)
      .def("candidates", &Bench::candidates)
      .def("engines", &Bench::engines)
      .def("legacy_find", &Bench::legacy_find, WithoutGil())
      .def("build", &Bench::build, WithoutGil())
      .def("check", &Bench::check, WithoutGil())
      .def("run", &Bench::run, WithoutGil())
      .def("cudnn_json", &Bench::cudnn_json)
      .def(
          "time",
          [](Bench& self, const std::string& id, int samples, double budget_us, bool cold,
             double give_up_us, double lose_interest_us, double estimate_us) {
            return self.time(id, {samples, budget_us, cold, give_up_us, lose_interest_us},
                             estimate_us);
          },
          WithoutGil());
}

void set_policy(const std::vector<std::array<int64_t, 4>>& errata, bool heuristic_b) {
  for (const auto& [operation, engine, rank, architecture] : errata) {
    policy().errata.push_back({static_cast<Operation>(operation), engine, rank, architecture});
  }
  policy().heuristic_b = heuristic_b;
}

}  // namespace
}  // namespace convscope

PYBIND11_MODULE(_C, module) {
  using namespace convscope;
  pybind11::register_local_exception<Refused>(module, "Refused");
  pybind11::class_<Problem>(module, "Problem")
      .def(pybind11::init(&Problem::parse))
      .def("to_dict", &Problem::to_json);
  bind_recorder(module);
  bind_rule(module);
  bind_bench(module);
  module.def("set_policy", set_policy)
      .def("install_seam", install_seam)
      .def("attach_tap", attach_tap)
      .def("watch_python_frames", watch_python_frames)
      .def("convolutions_outside_seam", convolutions_outside_seam)
      .def("matches_layer", matches_layer)
      .def("route_names", route_names)
      .def("predicted_candidates", predicted_candidates)
      .def("device_properties_json", device_properties_json)
      .def("cudnn_version", cudnnGetVersion);
  bind_sigterm(module);
  bind_private_write(module);
}
