#include "algorithms/factory.h"

#include "algorithms/cudnn_algorithm.h"
#include "algorithms/native.h"
#include "algorithms/route_algorithm.h"
#include "aten/device.h"

namespace convscope {
namespace {

bool compiles_for(const Route& route, int device) {
  return device < 0 || route.first_architecture <= device_architecture(device);
}

}  // namespace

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

void Factory::offer_route(const Selector& selector, const Taker& take, const Screen& screen) {
  const std::string& name = selector.pattern.routes.front();
  const auto found = all_routes().find(name);
  if (found == all_routes().end()) throw Refused("there is no route named '" + name + "'");
  const Route& route = found->second;
  const auto seen = as_route_sees(problem_);
  if (!seen) throw Refused("routes need output padding smaller than the stride");
  if (!route.applies(*seen)) throw Refused("this route needs " + route.needs);
  if (!compiles_for(route, device_)) {
    throw Refused(c10::str("this route needs a GPU of sm_", route.first_architecture,
                           " or later, and this one is sm_", device_architecture(device_)));
  }
  const Selector inner = selector.inner();
  if (!route.inner && !inner.is_heuristic()) throw Refused("this route has no inner algorithm");

  screen(AlgorithmId().inside(name), route.notes(*seen));
  if (!route.inner) return take(wrap_route(route, problem_, nullptr));
  Factory(inner_problem(route, *seen), device_, veto_)
      .offer(
          inner, [&](auto algorithm) { take(wrap_route(route, problem_, std::move(algorithm))); },
          [&](const AlgorithmId& id, Notes notes) { screen(id.inside(name), notes); });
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
  for (const auto& entry : all_routes()) {
    const Route& route = entry.second;
    const auto names_it = [&](const std::string& start) { return route.name.starts_with(start); };
    if (!seen || std::ranges::any_of(without, names_it) || !route.applies(*seen)) continue;
    if (!compiles_for(route, device_)) continue;
    const size_t before = found.size();
    const auto add = [&](const AlgorithmId& inner, Notes notes) {
      const AlgorithmId id = inner.inside(route.name);
      if (std::ranges::find(found, id, &Candidate::id) == found.end()) {
        found.push_back({id, route.notes(*seen) | notes});
      }
      return found.size() - before >= engines;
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
  return found;
}

}  // namespace convscope
