#include "algorithms/bench.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "algorithms/factory.h"
#include "algorithms/rig.h"
#include "aten/call.h"
#include "aten/device.h"
#include "core/legacy.h"
#include "core/plan.h"
#include "routes/route.h"

namespace convscope {
namespace {

template <class Items>
Json each_to_json(const Items& items) {
  std::vector<Json> converted;
  for (const auto& item : items) converted.push_back(item.to_json());
  return converted;
}

at::Device aten_device(int device) {
  return device < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, device);
}

void call_pytorch(const Problem& p, const Tensors& t) {
  const auto axes = [&](const std::array<int64_t, 3>& values) {
    return at::IntArrayRef(values.data(), p.rank);
  };
  if (p.pass == Pass::Forward) {
    at::convolution(t[kInput], t[kWeight], std::nullopt, axes(p.stride), axes(p.padding),
                    axes(p.dilation), p.transposed, axes(p.output_padding), p.groups);
  } else {
    at::convolution_backward(t[kOutput], t[kInput], t[kWeight], std::nullopt, axes(p.stride),
                             axes(p.padding), axes(p.dilation), p.transposed,
                             axes(p.output_padding), p.groups,
                             {p.pass == Pass::BackwardData, p.pass == Pass::BackwardFilter, false});
  }
}

}  // namespace

struct Bench::State {
  Problem problem;
  int device;
  Factory factory{problem, device};
  std::map<std::string, std::unique_ptr<Algorithm>> built = {};
  // Made on first use: listing needs no memory.
  std::unique_ptr<Rig> lazy_rig = nullptr;
  std::unique_ptr<Timer> timer = nullptr;

  Rig& rig() {
    if (!lazy_rig) lazy_rig = std::make_unique<Rig>(problem, device);
    return *lazy_rig;
  }

  const Algorithm& algorithm(const std::string& id) {
    auto found = built.find(id);
    if (found == built.end()) found = built.emplace(id, factory.make(id)).first;
    return *found->second;
  }

  std::function<void()> launcher(const std::string& id) {
    for (Role role : kRoles) {
      if (id != std::string("copy:") + name_of(role)) continue;
      const at::Tensor target = rig().tensors()[role];
      const at::Tensor source = packed(target, !problem.channels_last).clone();
      return [target, source] { target.copy_(source); };
    }
    if (id != kPyTorch) return rig().launcher(algorithm(id));
    rig().harness().release_workspace();  // the autotuner goes by the memory that is free
    return [this, lifted = problem.lifted()] { call_pytorch(lifted, rig().tensors()); };
  }
};

Bench::Bench(const Problem& problem, int device) : state_(new State{problem, device}) {}
Bench::~Bench() = default;

std::string Bench::backend() {
  const Problem p = state_->problem.lifted();
  const auto options = at::TensorOptions(scalar_type(p.dtype)).device(aten_device(state_->device));
  // The choice reads sizes and strides only, so the tensors need no memory of their own.
  const at::Tensor element = at::empty({1}, options);
  const auto stand_in = [&](Role role) {
    return at::from_blob(element.data_ptr(), p.shape(role), p.strides(role), options);
  };
  const auto axes = [&](const std::array<int64_t, 3>& values) {
    return c10::fromIntArrayRefSlow(at::IntArrayRef(values.data(), p.rank));
  };
  return name_of(at::native::select_conv_backend(
      stand_in(kInput), stand_in(kWeight), std::nullopt, axes(p.stride), axes(p.padding),
      axes(p.dilation), p.transposed, axes(p.output_padding), p.groups, std::nullopt));
}

Json Bench::candidates(bool legacy, size_t route_engines) {
  std::vector<Candidate> found;
  std::string refusal;
  try {
    if (state_->device >= 0) found = state_->factory.catalog().candidates(legacy);
  } catch (const Refused& error) {
    refusal = error.what();
  }
  if (route_engines) {
    for (Candidate& route : state_->factory.route_candidates(route_engines)) found.push_back(route);
  }
  return Json::object({{"candidates", each_to_json(found)}, {"refusal", Json::or_null(refusal)}});
}

Json Bench::engines() { return each_to_json(state_->factory.catalog().engines()); }

Json Bench::legacy_find(int64_t workspace_bytes) {
  Harness& harness = state_->rig().harness();
  std::vector<Json> results;
  for (const LegacyResult& result :
       convscope::legacy_find(current_cudnn_handle(), state_->problem, harness.data(),
                              harness.workspace(workspace_bytes), workspace_bytes)) {
    if (result.status != CUDNN_STATUS_SUCCESS) continue;
    results.push_back(Json::object(
        {{"id", result.choice.id(state_->problem)}, {"cudnn_us", 1000.0 * result.milliseconds}}));
  }
  return results;
}

Json Bench::build(const std::string& selector) {
  std::string id = selector;
  if (!state_->built.count(id)) {
    auto made = state_->factory.make(selector);
    id = made->id;
    state_->built[id] = std::move(made);
  }
  const Algorithm& algorithm = *state_->built[id];
  return Json::object({{"id", id},
                       {"notes", note_names(algorithm.notes)},
                       {"workspace", algorithm.workspace_bytes}});
}

Json Bench::check(const std::string& id) {
  return state_->rig().check(state_->algorithm(id)).to_json();
}

Json Bench::time(const std::string& id, const TimerOptions& options, double estimate_us) {
  const auto launch = state_->launcher(id);
  if (!state_->timer) state_->timer = std::make_unique<Timer>(state_->rig().harness().place());
  return state_->timer->time(launch, options, estimate_us).to_json();
}

double Bench::run(const std::string& id, int times) {
  const auto launch = state_->launcher(id);
  const Place& place = state_->rig().harness().place();
  place.synchronize();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < times; ++i) launch();
  place.synchronize();
  const auto elapsed = std::chrono::steady_clock::now() - start;
  return std::chrono::duration<double, std::micro>(elapsed).count() / std::max(times, 1);
}

std::string Bench::cudnn_json(const std::string& id) {
  const auto* plan = dynamic_cast<const Plan*>(state_->algorithm(id).runner());
  if (!plan) throw Refused("only the graph API has plans");
  return plan->cudnn_json();
}

Json predicted_candidates(const Problem& problem, const std::string& properties, int architecture,
                          bool with_engines) {
  Catalog catalog(problem, Target::described_by(properties), architecture);
  std::vector<Candidate> found = catalog.candidates(false);
  for (Candidate& candidate : found) {
    if (candidate.notes & kRuntimeCompiled) continue;  // building would compile it
    try {
      candidate.workspace_bytes = catalog.build(candidate.id)->workspace_bytes;
    } catch (const Refused& refusal) {
      candidate.refusal = refusal.what();
    }
  }
  return Json::object({{"candidates", each_to_json(found)},
                       {"engines", with_engines ? each_to_json(catalog.engines()) : Json()}});
}

std::vector<std::string> route_names() {
  std::vector<std::string> names;
  for (const auto& entry : all_routes()) names.push_back(entry.first);
  return names;
}

}  // namespace convscope
