#include "algorithms/factory.h"

#include "algorithms/cudnn_algorithm.h"
#include "algorithms/native.h"
#include "algorithms/registry.h"
#include "algorithms/route_algorithm.h"
#include "algorithms/test_tensors.h"
#include "aten/device.h"
#include "aten/process.h"

namespace convscope {

Factory::Factory(const Problem& problem, int device, std::string veto)
    : problem_(problem),
      device_(device),
      veto_(device < 0 ? "it runs on the CPU, where there is no cuDNN" : std::move(veto)) {}

Catalog& Factory::catalog() {
  if (!veto_.empty()) throw Refused(veto_);
  if (!catalog_) {
    catalog_.emplace(problem_, Target{current_cudnn_handle(), nullptr},
                     device_architecture(device_));
  }
  return *catalog_;
}

// The inner algorithm was chosen, and checked, for another problem: the one that the route made.
void Factory::offer_for_retired(const Selector& selector, const Taker& take, const Screen& screen) {
  const Selector inner = selector.inner();
  const auto say = [&](const std::string& what_runs) {
    const std::string message = c10::str("route:", selector.pattern.routes.front().name,
                                         " has been removed, so ", what_runs, ". Tune again.");
    if (first_time(message)) TORCH_WARN("convscope: ", message);
  };
  const Taker take_if_right = [&](std::unique_ptr<Algorithm> algorithm) {
    if (is_capturing(device_)) throw Refused("it cannot be checked in a CUDA graph's capture");
    TestResult verdict;
    refusing_on_failure([&] { verdict = TestTensors(problem_, device_).check(*algorithm); });
    if (!verdict.fault.empty()) throw Refused("it gives wrong results");
    if (verdict.notes & kLosesNonFinite) throw Refused("it loses NaN or Inf");
    take(std::move(algorithm));
  };
  std::string reason;
  try {
    if (!inner.is_heuristic()) {
      offer(inner, take_if_right, screen);
      return say("its inner " + inner.text + " runs alone, having passed the result check");
    }
  } catch (const Refused& refusal) {
    reason = " in place of its inner " + inner.text + " (" + refusal.what() + ")";
  }
  offer(Selector(), take, screen);
  say("the heuristic's pick runs" + reason);
}

void Factory::offer_route(const Selector& selector, const Taker& take, const Screen& screen) {
  RouteChoice choice = selector.pattern.routes.front();
  if (registry().retired.contains(choice.name)) return offer_for_retired(selector, take, screen);
  const auto found = registry().routes.find(choice.name);
  if (found == registry().routes.end())
    throw Refused("there is no route named '" + choice.name + "'");
  const Route& route = found->second;
  const auto seen = as_route_sees(problem_);
  if (!seen) throw Refused("routes need output padding smaller than the stride");
  if (const auto need = route.unmet_need(*seen, gpu_limits(device_).architecture)) {
    throw Refused("this route needs " + *need);
  }
  const Selector inner = selector.inner();
  if (!route.inner && !inner.is_heuristic()) throw Refused("this route has no inner algorithm");
  if (!route.configured && !choice.parameters.empty())
    throw Refused("this route has no parameters");
  if (route.configured && choice.parameters.empty()) {
    const std::vector<Parameters> configs = route.configs(*seen, gpu_limits(device_));
    if (configs.empty()) throw Refused("this route needs " + route.needs);
    choice.parameters = configs.front();
  }

  screen(AlgorithmId().inside(choice), route.notes(*seen));
  const Route::Run run = route.configured
                             ? route.configured(*seen, choice.parameters, gpu_limits(device_))
                             : route.run;
  const Taker wrap = [&](std::unique_ptr<Algorithm> algorithm) {
    take(wrap_route(route, choice, run, problem_, std::move(algorithm)));
  };
  if (!route.inner) return wrap(nullptr);
  Factory(inner_problem(route, *seen), device_, veto_)
      .offer(inner, wrap,
             [&](const AlgorithmId& id, Notes notes) { screen(id.inside(choice), notes); });
}

void Factory::offer(const Selector& selector, const Taker& take, const Screen& callers_screen) {
  const Screen screen = [&](const AlgorithmId& id, Notes notes) {
    if (const auto broken = broken_setting(problem_, notes); !broken.empty()) throw Refused(broken);
    if (callers_screen) callers_screen(id, notes);
  };
  const Taker take_if_fit = [&](std::unique_ptr<Algorithm> algorithm) {
    screen(algorithm->id, algorithm->notes);
    take(std::move(algorithm));
  };
  if (!selector.pattern.routes.empty()) return offer_route(selector, take_if_fit, screen);
  if (selector.pattern.is_native() || (selector.is_heuristic() && !veto_.empty())) {
    return take_if_fit(make_native(problem_));
  }
  Refusals refusals;
  const bool taken = catalog().visit(selector, [&](const AlgorithmId& id, Notes notes) {
    try {
      screen(id, notes);
      take_if_fit(wrap_runner(problem_, catalog().build(id, selector.at_once)));
      return true;
    } catch (const Refused& refusal) {
      refusals.add(refusal);
      return false;
    }
  });
  if (!taken) throw refusals.verdict();
}

std::unique_ptr<Algorithm> Factory::make(const Selector& selector) {
  std::unique_ptr<Algorithm> made;
  offer(selector, [&](std::unique_ptr<Algorithm> algorithm) { made = std::move(algorithm); });
  return made;
}

std::vector<Candidate> Factory::route_candidates(size_t engines,
                                                 const std::vector<std::string>& without) {
  std::vector<Candidate> found = {{AlgorithmId::native()}};
  const auto seen = as_route_sees(problem_);
  for (const auto& entry : registry().routes) {
    const Route& route = entry.second;
    if (!seen || std::ranges::count(without, entry.first)) continue;
    if (route.unmet_need(*seen, gpu_limits(device_).architecture)) continue;
    const size_t full = found.size() + engines;
    for (const Parameters& parameters : route.configs(*seen, gpu_limits(device_))) {
      if (found.size() >= full) break;
      const auto add = [&](const AlgorithmId& inner, Notes notes) {
        const AlgorithmId id = inner.inside({entry.first, parameters});
        if (std::ranges::find(found, id, &Candidate::id) == found.end()) {
          found.push_back(
              {.id = id, .notes = route.notes(*seen) | notes, .uses_cublas = route.uses_cublas});
        }
        return found.size() >= full;
      };
      if (!route.inner || !veto_.empty()) {
        add(route.inner ? AlgorithmId::native() : AlgorithmId(), 0);
        continue;
      }
      try {
        Factory(inner_problem(route, *seen), device_, veto_).catalog().visit(Selector(), add);
      } catch (const Refused& refusal) {
        add(AlgorithmId(), 0);
        found.back().refusal = refusal.what();
      }
    }
  }
  return found;
}

}  // namespace convscope
