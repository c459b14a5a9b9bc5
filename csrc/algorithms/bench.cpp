#include "algorithms/bench.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>

#include "algorithms/factory.h"
#include "algorithms/test_tensors.h"
#include "aten/call.h"
#include "aten/device.h"
#include "aten/versions.h"
#include "cudnn/legacy.h"
#include "cudnn/plan.h"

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
    at::convolution(t[kInput], t[kWeight], t[kBias], axes(p.stride), axes(p.padding),
                    axes(p.dilation), p.transposed, axes(p.output_padding), p.groups);
  } else {
    at::convolution_backward(
        t[kOutput], t[kInput], t[kWeight], at::IntArrayRef(p.shape(kBias)), axes(p.stride),
        axes(p.padding), axes(p.dilation), p.transposed, axes(p.output_padding), p.groups,
        {p.pass == Pass::BackwardData, p.pass == Pass::BackwardFilter, p.has_bias()});
  }
}

std::string pytorch_backend(const Problem& problem, int device) {
  const Problem p = problem.lifted();
  const at::Tensor like =
      at::empty({1}, at::TensorOptions(scalar_type(p.dtype)).device(aten_device(device)));
  const auto tensor = [&](Role role) { return stand_in(p.shape(role), p.strides(role), like); };
  const auto axes = [&](const std::array<int64_t, 3>& values) {
    return c10::fromIntArrayRefSlow(at::IntArrayRef(values.data(), p.rank));
  };
  return name_of(at::native::select_conv_backend(
      tensor(kInput), tensor(kWeight), std::nullopt, axes(p.stride), axes(p.padding),
      axes(p.dilation), p.transposed, axes(p.output_padding), p.groups, std::nullopt));
}

// `absence` says why cuDNN's candidates are missing, or is empty.
Json listing(std::vector<Candidate> found, const Policy& policy, const std::string& backend,
             const std::string& absence) {
  for (Candidate& candidate : found) policy.assess(candidate, backend == "cudnn");
  return Json::object({{"backend", backend},
                       {"candidates", each_to_json(found)},
                       {"absence", Json::or_null(absence)}});
}

std::string absence_for(const Refused& refusal) {
  if (!refusal.is_lasting()) throw refusal;
  return std::string("cuDNN refuses this problem: ") + refusal.what();
}

}  // namespace

struct Bench::State {
  Problem problem;
  int device;
  Factory factory{problem, device, current_switches().veto(problem)};
  std::map<std::string, std::unique_ptr<Algorithm>> built = {};
  // Made on first use: listing needs no memory.
  std::unique_ptr<TestTensors> lazy_tensors = nullptr;
  std::unique_ptr<Timer> lazy_timer = nullptr;

  TestTensors& test_tensors() {
    if (!lazy_tensors) lazy_tensors = std::make_unique<TestTensors>(problem, device);
    return *lazy_tensors;
  }

  Timer& timer() {
    if (!lazy_timer) lazy_timer = std::make_unique<Timer>(test_tensors().test_data().place());
    return *lazy_timer;
  }

  const Algorithm& algorithm(const std::string& id) {
    if (!built.contains(id)) built.emplace(id, factory.make(Selector::parse(id, true)));
    return *built.at(id);
  }

  double wall_us(const Timer::Launch& launch, int times) {
    const Place& place = test_tensors().test_data().place();
    place.synchronize();
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < times; ++i) launch();
    place.synchronize();
    const auto elapsed = std::chrono::steady_clock::now() - start;
    return std::chrono::duration<double, std::micro>(elapsed).count() / std::max(times, 1);
  }
};

Bench::Bench(const Problem& problem, int device)
    : state_(new State{problem.under_tf32_override(), device}) {}
Bench::~Bench() = default;

Json Bench::candidates(bool legacy, size_t route_engines, const std::vector<std::string>& without) {
  const Problem& problem = state_->problem;
  const int device = state_->device;
  Factory& factory = state_->factory;
  std::vector<Candidate> found;
  std::string absence;
  try {
    if (factory.veto().empty()) {
      found = factory.catalog().candidates(legacy);
    } else if (device >= 0) {
      absence = "cuDNN is left out, since " + factory.veto() + ".";
    }
  } catch (const Refused& refusal) {
    absence = absence_for(refusal);
  }
  if (route_engines) {
    std::ranges::move(factory.route_candidates(route_engines, without), std::back_inserter(found));
  }
  std::string backend;
  refusing_on_failure([&] { backend = pytorch_backend(problem, device); });
  const Policy policy(problem, device < 0 ? 0 : device_architecture(device));
  return listing(std::move(found), policy, backend, absence);
}

Json Bench::engines() { return each_to_json(state_->factory.catalog().engines()); }

Json Bench::legacy_find(int64_t workspace_bytes) {
  TestData& test_data = state_->test_tensors().test_data();
  std::vector<Json> results;
  for (const LegacyResult& result :
       convscope::legacy_find(current_cudnn_handle(), state_->problem, test_data.data(),
                              test_data.workspace(workspace_bytes), workspace_bytes)) {
    if (result.status != CUDNN_STATUS_SUCCESS) continue;
    results.push_back(Json::object({{"id", result.choice.id(state_->problem).text()},
                                    {"cudnn_us", 1000.0 * result.milliseconds}}));
  }
  return results;
}

Json Bench::build(const std::string& selector) {
  std::string id = selector;
  if (!state_->built.count(id)) {
    auto made = state_->factory.make(Selector::parse(selector));
    id = made->id.text();
    state_->built[id] = std::move(made);
  }
  const Algorithm& algorithm = *state_->built[id];
  return Json::object({{"id", id},
                       {"notes", note_names(algorithm.notes)},
                       {"workspace", algorithm.workspace_bytes}});
}

Json Bench::check(const std::string& id) {
  return state_->test_tensors().check(state_->algorithm(id)).to_json();
}

Json Bench::replay(const std::string& id, const std::array<std::string_view, 2>& operands) {
  const Finding finding = state_->test_tensors().replay(state_->algorithm(id), operands);
  const bool wrong = finding.kind == Finding::Kind::Wrong;
  return Json::object({{"error", finding.error.value_or(0)},
                       {"fault", Json::or_null(wrong ? finding.detail : "")}});
}

Json Bench::time(const std::string& id, const TimerOptions& options, double estimate_us) {
  const auto launch = state_->test_tensors().launcher(state_->algorithm(id));
  return state_->timer().time(launch, options, estimate_us).to_json();
}

double Bench::run(const std::string& id, int times) {
  return state_->wall_us(state_->test_tensors().launcher(state_->algorithm(id)), times);
}

double Bench::run_pytorch(int times) {
  TestTensors& test_tensors = state_->test_tensors();
  test_tensors.test_data().release_workspace();  // the autotuner goes by the memory that is free
  const Problem lifted = state_->problem.lifted();
  return state_->wall_us(
      [&] { refusing_on_failure([&] { call_pytorch(lifted, test_tensors.tensors()); }); }, times);
}

Json Bench::time_copy(const std::string& tensor, const TimerOptions& options) {
  const auto role = std::ranges::find_if(kRoles, [&](Role r) { return tensor == name_of(r); });
  if (role == kRoles.end()) throw Refused("a problem has no tensor named '" + tensor + "'");
  const at::Tensor target = state_->test_tensors().tensors()[*role];
  at::Tensor source;
  refusing_on_failure([&] { source = packed(target, !state_->problem.channels_last).clone(); });
  return state_->timer().time([&] { target.copy_(source); }, options).to_json();
}

std::string Bench::cudnn_json(const std::string& id) {
  const auto* plan = dynamic_cast<const Plan*>(state_->algorithm(id).runner());
  if (!plan) throw Refused("only the graph API has plans");
  return plan->cudnn_json();
}

Json predicted_candidates(const Problem& given, const std::string& properties, int architecture) {
  const Problem problem = given.under_tf32_override();
  Catalog catalog(problem, Target::described_by(properties), architecture);
  std::vector<Candidate> found;
  std::string absence;
  try {
    found = catalog.candidates(false);
  } catch (const Refused& refusal) {
    absence = absence_for(refusal);
  }
  for (Candidate& candidate : found) {
    const bool would_compile = candidate.notes & kRuntimeCompiled;
    if (would_compile || !catalog.policy().prohibition(candidate.id, candidate.notes).empty()) {
      continue;
    }
    try {
      candidate.workspace_bytes = catalog.build(candidate.id)->workspace_bytes;
    } catch (const Refused& refusal) {
      candidate.refusal = refusal.what();
    }
  }
  return listing(std::move(found), catalog.policy(), predicted_backend(problem, architecture),
                 absence);
}

Json predicted_engines(const Problem& problem, const std::string& properties, int architecture) {
  return each_to_json(
      Catalog(problem.under_tf32_override(), Target::described_by(properties), architecture)
          .engines());
}

}  // namespace convscope
