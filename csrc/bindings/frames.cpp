#include "bindings/frames.h"

#include <frameobject.h>
#include <pybind11/stl.h>

#include "aten/process.h"
#include "aten/recurring_map.h"
#include "bindings/stack.h"
#include "force/call_context.h"

namespace convscope {
namespace {

namespace py = pybind11;

enum FrameKind { kOrdinary, kModuleCall, kGenerated, kCompiler };
constexpr size_t kMostCacheEntries = 50'000;

// Each thread's own note of what the functions on its stack are, so that a walk takes no lock.
struct KindCache {
  struct Slot {
    PyObject* code = nullptr;
    int kind = kOrdinary;
  };
  static constexpr int kBits = 8;

  Slot& slot(PyObject* code) {
    return slots[reinterpret_cast<uintptr_t>(code) * 0x9E3779B97F4A7C15 >> (64 - kBits)];
  }

  uint64_t version = 0;
  std::array<Slot, 1 << kBits> slots = {};
};

// Never destroyed. Its tables are changed under both the GIL and state_mutex(). Either will do to
// read `kinds`, and `layers` needs the second.
struct FrameWatcher {
  struct KnownLayer {
    py::weakref innermost, outermost;  // an address alone could be a later module's
    py::object generated;              // or a later function's
    LayerPtr layer;
  };
  struct CallSite {
    PyObject *innermost = nullptr, *outermost = nullptr;  // modules
    // One generated function calls for many layers, each from an instruction of its own.
    PyObject* generated = nullptr;
    int offset = 0;

    bool operator==(const CallSite&) const = default;
  };
  struct CallSiteHash {
    size_t operator()(const CallSite& site) const noexcept {
      return std::hash<void*>()(site.innermost) + static_cast<size_t>(site.offset);
    }
  };

  py::object classify, describe, set_eval_frame;
  py::str self{"self"};
  LayerPtr compiler = std::make_shared<Layer>(Layer{{}, std::nullopt, "", true, false, true});
  std::unordered_map<PyObject*, std::pair<py::object, int>> kinds = {};
  RecurringMap<CallSite, KnownLayer, CallSiteHash> layers = {};
  // Goes up when a table is emptied, after which a new function may have an old one's address.
  std::atomic<uint64_t> version = 0;

  // With torch.compile's frame hook off, or it would compile our Python in the user's name.
  py::object call_uncompiled(const py::object& function, const py::object& argument) {
    const py::object hook = set_eval_frame(py::none());
    PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
    const py::error_scope pending_error;
    set_eval_frame(hook);
    return py::reinterpret_steal<py::object>(result);
  }

  template <class Result>
  Result ask(const py::object& function, const py::object& argument) {
    const py::object result = call_uncompiled(function, argument);
    if (!result) throw py::error_already_set();
    return result.cast<Result>();
  }

  // What is dropped is released after the lock, since that can run any Python.
  template <class Table, class Key, class Value>
  void store(Table& table, const Key& key, Value value) {
    Table dropped;
    const std::lock_guard lock(state_mutex());
    if (table.size() >= kMostCacheEntries) {
      table.swap(dropped);
      ++version;
    }
    std::swap(table[key], value);
  }

  std::optional<int> known_kind(KindCache& cache, PyObject* code) {
    KindCache::Slot& slot = cache.slot(code);
    if (slot.code != code) {
      const std::lock_guard lock(state_mutex());
      const auto found = kinds.find(code);
      if (found == kinds.end()) return std::nullopt;
      slot = {code, found->second.second};
    }
    return slot.kind;
  }

  // Null if there is none.
  LayerPtr known_layer(const CallSite& site) {
    const auto target = [](const py::weakref& ref) {
      return reinterpret_cast<PyWeakReference*>(ref.ptr())->wr_object;
    };
    const std::lock_guard lock(state_mutex());
    const KnownLayer* known = layers.find(site);
    if (!known || target(known->innermost) != site.innermost ||
        target(known->outermost) != site.outermost) {
      return nullptr;
    }
    if (const KnownLayer* next = layers.expected()) {
      prefetch(next->layer.get());
      prefetch(next->innermost.ptr());
    }
    return known->layer;
  }

  // The steady state, with no GIL. Nothing if any frame or layer is new.
  std::optional<LayerPtr> known_running_layer(PyThreadState* thread) {
    thread_local KindCache cache;
    if (cache.version != version) cache = {version};
    CallSite site;
    bool all_known = true, in_compiler = false;
    const auto is_ordinary = [&](PyObject* code) {
      const KindCache::Slot& slot = cache.slot(code);
      return slot.code == code && slot.kind == kOrdinary;
    };
    const bool readable =
        visit_raw_frames(thread, is_ordinary, [&](PyObject* code, PyObject* first, int offset) {
          const auto kind = known_kind(cache, code);
          all_known = kind.has_value();
          if (kind == kGenerated && !site.innermost && !site.generated) {
            site.generated = code;
            site.offset = offset;
          }
          in_compiler = kind == kCompiler;
          if (kind == kModuleCall && first) {
            site.outermost = PyCell_Check(first) ? PyCell_GET(first) : first;
            if (!site.innermost) site.innermost = site.outermost;
          }
          return all_known && !in_compiler;
        });
    if (!readable || !all_known) return std::nullopt;
    if (in_compiler) return compiler;
    if (!site.generated && !site.innermost) return nullptr;
    if (LayerPtr layer = known_layer(site)) return layer;
    return std::nullopt;
  }

  int kind_of(PyFrameObject* frame) {
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (const auto found = kinds.find(code.ptr()); found != kinds.end())
      return found->second.second;
    const int kind = ask<int>(classify, code);
    store(kinds, code.ptr(), std::pair(code, kind));
    return kind;
  }

  py::object module_of(const py::object& frame) const {
    py::object module = variable_of(frame, self);
    if (module.is_none()) throw py::cast_error("the frame has no module");
    return module;
  }

  // And whether that may be kept.
  std::pair<LayerPtr, bool> described(const py::object& modules) {
    auto layer = std::make_shared<Layer>();
    bool lasting = false;
    std::tie(layer->name, layer->model, layer->owners, layer->compiled, layer->replica,
             layer->why_unnamed, lasting) =
        ask<std::tuple<std::optional<std::string>, std::string, std::vector<uintptr_t>, bool, bool,
                       std::string, bool>>(describe, modules);
    return {layer, lasting};
  }

  LayerPtr running_layer() {
    std::vector<py::object> calls;
    py::object generated;
    CallSite site;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      const int kind = kind_of(raw);
      if (kind == kCompiler) return compiler;
      if (kind == kGenerated && calls.empty() && !generated) {
        generated = frame.attr("f_code");
        site = {.generated = generated.ptr(), .offset = frame.attr("f_lasti").cast<int>()};
      }
      if (kind == kModuleCall) calls.push_back(frame);
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    if (calls.empty()) return generated ? described(py::none()).first : nullptr;

    const py::object innermost = module_of(calls.front()), outermost = module_of(calls.back());
    site.innermost = innermost.ptr();
    site.outermost = outermost.ptr();
    if (LayerPtr layer = known_layer(site)) return layer;
    py::list modules;
    if (!generated) {
      for (const py::object& call : calls) modules.append(module_of(call));
    }
    const auto [layer, lasting] = described(generated ? py::object(py::none()) : modules);
    if (lasting) {
      store(layers, site,
            KnownLayer{py::weakref(py::handle(innermost)), py::weakref(py::handle(outermost)),
                       generated, layer});
    }
    return layer;
  }
};

FrameWatcher* watcher = nullptr;
unsigned long main_thread = 0;

int raise_again(void* error) {
  std::unique_ptr<py::error_already_set>(static_cast<py::error_already_set*>(error))->restore();
  return -1;
}

LayerPtr find_running_layer() {
  PyThreadState* const thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : nullptr;
  if (!thread) return nullptr;
  if (auto known = watcher->known_running_layer(thread)) return *known;
  const PyGILState_STATE gil = PyGILState_Ensure();
  LayerPtr layer;
  try {
    layer = watcher->running_layer();
  } catch (py::error_already_set& error) {
    // A lookup that fails costs only the name. Anything else came from a signal handler that ran
    // inside our Python, and is raised again in the user's. Only the main thread runs those.
    if (PyThread_get_thread_ident() == main_thread && !error.matches(PyExc_LookupError) &&
        !error.matches(PyExc_AttributeError) && !error.matches(PyExc_NameError) &&
        !error.matches(PyExc_TypeError) && !error.matches(PyExc_RecursionError)) {
      Py_AddPendingCall(raise_again, new py::error_already_set(error));
    }
  } catch (const py::cast_error&) {
    // Likewise no name.
  }
  PyGILState_Release(gil);
  return layer;
}

}  // namespace

void watch_python_frames(py::object classify, py::object describe, py::object set_eval_frame) {
  if (watcher) return;
  watcher = new FrameWatcher{std::move(classify), std::move(describe), std::move(set_eval_frame)};
  const py::object main = py::module_::import("threading").attr("main_thread")();
  main_thread = main.attr("ident").cast<unsigned long>();
  set_layer_finder(find_running_layer);
}

py::object variable_of(const py::object& frame, const py::str& name) {
  if (!PyFrame_Check(frame.ptr())) throw py::type_error("that is no frame");
#if PY_VERSION_HEX >= 0x030C0000
  PyObject* value = PyFrame_GetVar(reinterpret_cast<PyFrameObject*>(frame.ptr()), name.ptr());
  if (value) return py::reinterpret_steal<py::object>(value);
  PyErr_Clear();  // Dynamo may have put a local with no value before a closure's variable
#endif
  const py::object all = frame.attr("f_locals"), found = all.attr("get")(name);
  // A function's may be a copy, which would keep tensors alive after the function drops them.
  const int flags = frame.attr("f_code").attr("co_flags").cast<int>();
  if (PyDict_Check(all.ptr()) && (flags & CO_OPTIMIZED)) PyDict_Clear(all.ptr());
  return found;
}

void call_hook(py::object hook, const py::object& argument) {
  if (hook && !watcher->call_uncompiled(hook, argument)) {
    // The hook keeps its own errors, so this one came from a signal handler.
    Py_AddPendingCall(raise_again, new py::error_already_set());
  }
}

void PythonStepHook::step_begins(const StepStart& start) {
  if (!Py_IsInitialized()) return;
  const PyGILState_STATE gil = PyGILState_Ensure();
  call_hook(hook, py::cast(StepStart(start)));
  PyGILState_Release(gil);
}

void forget_layers() {
  decltype(FrameWatcher::layers) dropped;  // after the lock
  const std::lock_guard lock(state_mutex());
  if (watcher) watcher->layers.swap(dropped);
}

}  // namespace convscope
