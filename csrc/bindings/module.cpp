// python/convscope/native/_C.pyi gives the types of what is bound here.
// No tensor crosses this boundary, so it needs neither ATen's headers nor libtorch_python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "algorithms/ahead.h"
#include "algorithms/bench.h"
#include "bindings/frames.h"
#include "bindings/library.h"
#include "bindings/private_write.h"
#include "bindings/sigterm.h"
#include "cudnn/graph.h"
#include "cudnn/policy.h"
#include "dispatch/blocks.h"
#include "dispatch/hook.h"
#include "dispatch/replay.h"
#include "force/prepare_picks.h"
#include "gpu/kernel_file.h"
#include "picks/file.h"
#include "record/graph_nodes.h"
#include "record/listener.h"
#include "record/operator_watch.h"

namespace pybind11::detail {

// Results arrive in Python as JSON bytes, for msgspec to read into their types.
template <>
struct type_caster<convscope::Json> {
  static constexpr auto name = const_name("bytes");
  static handle cast(const convscope::Json& json, return_value_policy, handle) {
    return bytes(json.text()).release();
  }
};

}  // namespace pybind11::detail

namespace convscope {
namespace {

namespace py = pybind11;
using namespace py::literals;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_errors(py::module_& module) {
  static const py::handle refused = py::exception<Refused>(module, "Refused").release();
  static const py::handle fault = py::exception<DeviceFault>(module, "Fault", refused).release();
  static const py::handle no_memory =
      py::exception<std::bad_alloc>(module, "OutOfMemory", refused).release();
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(error);
    } catch (const Refused& refusal) {
      const py::handle types[] = {refused, fault, no_memory};  // by Cause
      py::set_error(types[static_cast<size_t>(refusal.cause)], refusal.what());
    } catch (const DeviceFault& failure) {
      py::set_error(fault, failure.what());
    }
  });
}

void warn_of_overridden_kernels() {
  for (const std::string& kernel : overridden_kernels()) {
    const std::string message = "convscope: another library has registered its own kernel for " +
                                kernel + ". What it does not hand on is not recorded or forced.";
    if (first_time(message) && PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 1) < 0) {
      PyErr_WriteUnraisable(nullptr);  // a filter made it an error, which must not end the job
    }
  }
}

template <class Block>
void bind_opening(py::class_<Block, std::shared_ptr<Block>>& block) {
  block.def("open", [](const std::shared_ptr<Block>& self) { open_block(self); })
      .def("close", [](const std::shared_ptr<Block>& self) {
        close_block(self);
        warn_of_overridden_kernels();
      });
}

void bind_checker(py::module_& module) {
  py::class_<Checker, std::shared_ptr<Checker>>(module, "Checker")
      .def(py::init<std::optional<int64_t>>(), py::kw_only(), "evidence_bytes"_a)
      .def("collect", &Checker::collect)
      .def("faults", &Checker::faults)
      .def("evidence_row",
           [](const Checker& self) {
             const auto evidence = self.evidence();
             return evidence ? std::optional(evidence->row) : std::nullopt;
           })
      .def("evidence_tensors", [](const Checker& self) {
        py::dict tensors;
        if (const auto evidence = self.evidence()) {
          for (const auto& [name, data] : evidence->tensors)
            tensors[name.c_str()] = py::bytes(data);
        }
        return tensors;
      });
}

void bind_recorder(py::module_& module) {
  py::class_<Recorder, std::shared_ptr<Recorder>> recorder(module, "Recorder");
  recorder
      .def(py::init([](ModelNames names, std::optional<int64_t> steps,
                       std::optional<double> seconds, bool follow_picks, bool follow_calls,
                       bool nvtx, bool keep_cudnn_json, std::shared_ptr<Checker> checker) {
             return std::make_shared<Recorder>(
                 RecorderOptions{std::move(names), steps, seconds, follow_picks, follow_calls, nvtx,
                                 keep_cudnn_json, std::move(checker)});
           }),
           py::kw_only(), "names"_a = ModelNames(), "steps"_a = py::none(),
           "seconds"_a = py::none(), "follow_picks"_a = false, "follow_calls"_a = false,
           "nvtx"_a = false, "keep_cudnn_json"_a = false, "checker"_a = py::none())
      .def("finished", &Recorder::finished)
      .def("is_running",
           [](const std::shared_ptr<Recorder>& self) {
             return std::ranges::count(open_blocks()->recorders, self) && !self->finished();
           })
      .def(
          "mark_calls",
          [](const Recorder& self, bool on) { traced_recorder = on ? &self : nullptr; }, "on"_a)
      .def("row_count", &Recorder::row_count)
      .def("snapshot_json", &Recorder::to_json, WithoutGil());
  bind_opening(recorder);
}

void bind_step_hook(py::module_& module) {
  py::class_<StepStart>(module, "StepStart")
      .def_readonly("layers", &StepStart::layers)
      .def_readonly("sizes", &StepStart::sizes)
      .def_readonly("gpu", &StepStart::gpu);

  using Held = std::shared_ptr<PythonStepHook>;
  py::class_<PythonStepHook, Held>(module, "StepHook")
      .def(py::init<py::object>(), "hook"_a)
      .def("open", [](const Held& self) { open_block(self); })
      .def("close",
           [](const Held& self) {
             close_block(self);
             self->hook = py::object();
           })
      .def("calls", [](const PythonStepHook& self) { return self.calls.load(); })
      .def("captured_calls", [](const PythonStepHook& self) { return self.captured_calls.load(); });
  module.def("capture_is_running", [] { return capture_is_running.load(); })
      .def("take_traced_graphs", take_traced_graphs);
}

void bind_operator_watch(py::module_& module) {
  static py::object& hook = *new py::object();  // touched only under the GIL
  module
      .def(
          "watch_operators",
          [](py::object function) {
            hook = std::move(function);
            watch_operators([] {
              if (!Py_IsInitialized()) return;
              const PyGILState_STATE gil = PyGILState_Ensure();
              call_hook(hook, py::int_(operators_begun()));
              PyGILState_Release(gil);
            });
          },
          "hook"_a)
      .def("stop_watching_operators",
           [] {
             stop_watching_operators();
             hook = py::object();
           })
      .def("operators_begun", operators_begun)
      .def("operators_open", operators_open)
      .def("interrupt_operators", [] {
        interrupt_operators();
        // The main thread can also be reached while it runs Python alone.
        Py_AddPendingCall([](void*) { return answer_interrupt(), 0; }, nullptr);
      });
}

void bind_rule(py::module_& module) {
  py::class_<Scope>(module, "Scope")
      .def(py::init([](ModelNames names, std::vector<std::string> patterns,
                       std::vector<int64_t> elements, const std::vector<Problem>& problems,
                       std::array<bool, 3> passes) {
             Scope scope{std::move(names), std::move(patterns), std::move(elements), {}, passes};
             for (const Problem& problem : problems) scope.problems.insert(scope_key(problem));
             return scope;
           }),
           py::kw_only(), "names"_a, "patterns"_a, "pattern_elements"_a, "problems"_a, "passes"_a);

  // A pick is answered by its place among the device's.
  const auto place_of = [](const Pick* pick, const DevicePicks& picks) {
    return pick ? std::optional(pick - picks.all.data()) : std::nullopt;
  };
  py::class_<PickTable, std::shared_ptr<PickTable>>(module, "PickTable")
      .def(py::init([](const std::string& text, int64_t cudnn) {
             const py::gil_scoped_release released;
             const auto [table, error] = read_picks(text, cudnn);
             return table ? table : throw std::invalid_argument(error);
           }),
           "text"_a, "cudnn"_a)
      .def_readonly("why_unusable", &PickTable::why_unusable)
      .def(
          "nearest",
          [=](const PickTable& self, const std::string& device, const Problem& problem) {
            const DevicePicks& picks = self.devices.at(device);
            const NearbyPick* found = picks.nearby.nearest(problem, nullptr);
            return place_of(found ? &found->source : nullptr, picks);
          },
          "device"_a, "problem"_a)
      .def(
          "settled",
          [=](const PickTable& self, const std::string& device, const Problem& problem,
              const std::optional<std::string>& layer) {
            const DevicePicks& picks = self.devices.at(device);
            return place_of(picks.settled(problem, layer ? &*layer : nullptr), picks);
          },
          "device"_a, "problem"_a, "layer"_a);

  py::class_<Rule, std::shared_ptr<Rule>> rule(module, "Rule");
  rule.def_static(
          "force",
          [](Scope scope, const std::string& selector, bool exact, bool check, bool fallback) {
            return std::make_shared<Rule>(std::move(scope),
                                          Force{Selector::parse(selector, exact), check}, fallback);
          },
          "scope"_a, "selector"_a, py::kw_only(), "exact"_a, "check"_a, "fallback"_a)
      .def_static(
          "ban",
          [](Scope scope, const std::vector<std::string>& texts, std::optional<int64_t> cap,
             bool fallback) {
            Ban ban{{}, cap};
            for (const std::string& text : texts) ban.selectors.push_back(Selector::parse(text));
            return std::make_shared<Rule>(std::move(scope), std::move(ban), fallback);
          },
          "scope"_a, "selectors"_a, py::kw_only(), "max_workspace"_a, "fallback"_a)
      .def_static(
          "apply",
          [](Scope scope, bool fallback, bool nearby, bool automatic) {
            Apply apply;
            apply.nearby = nearby;
            apply.automatic = automatic;
            return std::make_shared<Rule>(std::move(scope), std::move(apply), fallback);
          },
          "scope"_a, py::kw_only(), "fallback"_a, "nearby"_a, "automatic"_a)
      .def(
          "use_picks",
          [](Rule& self, std::shared_ptr<PickTable> table) {
            std::get<Apply>(self.action).use(std::move(table));
          },
          "table"_a)
      .def(
          "prepare",
          [](const std::shared_ptr<Rule>& self, int device) {
            const auto [ready, failed, messages] =
                prepare_picks(self, open_blocks()->rules, device);
            return Json::object({{"ready", ready}, {"failed", failed}, {"messages", messages}});
          },
          "device"_a, WithoutGil())
      .def("compile_variants", compile_variants, "device"_a, WithoutGil())
      .def("met_convolution", [](const Rule& self) { return self.met_convolution.load(); })
      .def("patterns_matched",
           [](const Rule& self) {
             return std::vector<bool>(self.patterns_matched.begin(), self.patterns_matched.end());
           })
      .def("problem_matched", [](const Rule& self) { return self.problem_matched.load(); })
      .def("coverage", [](const Rule& self) {
        std::unique_lock lock(state_mutex());
        const Coverage coverage = std::get<Apply>(self.action).coverage;
        lock.unlock();
        return coverage.to_json();
      });
  bind_opening(rule);
  module.def("open_rules", [] {
    const RuleStack rules = open_blocks()->rules;
    return rules ? *rules : std::vector<std::shared_ptr<Rule>>();
  });
}

void bind_bench(py::module_& module) {
  py::class_<TimerOptions>(module, "TimerOptions")
      .def(py::init<int, double, bool, double, double>(), py::kw_only(), "samples"_a, "budget_us"_a,
           "cold"_a, "give_up_us"_a, "lose_interest_us"_a);

  py::class_<Bench>(module, "Bench")
      .def(py::init<const Problem&, int>(), "problem"_a, "device"_a)
      .def("candidates", &Bench::candidates, py::kw_only(), "legacy"_a, "route_engines"_a,
           "without"_a = std::vector<std::string>())
      .def("engines", &Bench::engines)
      .def("legacy_find", &Bench::legacy_find, "workspace"_a, WithoutGil())
      .def("build", &Bench::build, "selector"_a, WithoutGil())
      .def("check", &Bench::check, "algorithm"_a, WithoutGil())
      .def("replay", &Bench::replay, "algorithm"_a, "operands"_a, WithoutGil())
      .def("time", &Bench::time, "algorithm"_a, "options"_a, "estimate_us"_a, WithoutGil())
      .def("run", &Bench::run, "algorithm"_a, "times"_a, WithoutGil())
      .def("cudnn_json", &Bench::cudnn_json, "algorithm"_a)
      .def("run_pytorch", &Bench::run_pytorch, "times"_a, WithoutGil())
      .def("time_copy", &Bench::time_copy, "tensor"_a, "options"_a, WithoutGil());
}

void bind_kernel_file(py::module_& module) {
  const auto load = [](const std::string& path) {
    try {
      load_kernel_file(path);
    } catch (const std::invalid_argument& refusal) {
      return py::bytes(refusal.what());  // it names the file, in any bytes
    }
    return py::bytes();
  };
  const auto finish = [](const std::string& made_for) {
    return py::bytes(finish_kernel_file(made_for));
  };
  module.def("load_kernel_file", load, "path"_a)
      .def("begin_kernel_file", begin_kernel_file)
      .def("finish_kernel_file", finish, "made_for"_a);
}

void bind_functions(py::module_& module) {
  module.def("install_hook", install_hook)
      .def("attach_listener", attach_listener)
      .def("watch_python_frames", watch_python_frames, py::kw_only(), "classify"_a, "describe"_a,
           "set_eval_frame"_a)
      .def("variable_of", variable_of, "frame"_a, "name"_a)
      .def("forget_layers", forget_layers)
      .def("convolutions_outside_hook", convolutions_outside_hook)
      .def("matches_layer", matches_layer, "pattern"_a, "name"_a)
      .def("compile_ahead", compile_ahead, "problem"_a, "configs"_a, "without"_a, "device"_a,
           WithoutGil())
      .def("policy_doubts", [] { return Policy(Problem(), 0).doubts(); })
      .def("predicted_candidates", predicted_candidates, "problem"_a, "properties"_a,
           "architecture"_a)
      .def("predicted_engines", predicted_engines, "problem"_a, "properties"_a, "architecture"_a)
      .def("device_properties_json", device_properties_json, "device"_a);
}

}  // namespace
}  // namespace convscope

PYBIND11_MODULE(_C, module) {
  using namespace convscope;
  bind_errors(module);
  py::class_<Problem>(module, "Problem")
      .def(py::init(&Problem::parse), "fields"_a)
      .def("describe", &Problem::describe)
      .def("to_json", &Problem::to_json);
  bind_checker(module);
  bind_recorder(module);
  bind_step_hook(module);
  bind_operator_watch(module);
  bind_rule(module);
  bind_bench(module);
  bind_kernel_file(module);
  bind_functions(module);
  bind_sigterm(module);
  bind_private_write(module);
  bind_library(module);
}
