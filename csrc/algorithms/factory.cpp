#include "algorithms/factory.h"

#include "algorithms/native.h"
#include "aten/device.h"
#include "core/policy.h"
#include "routes/route.h"

namespace convscope {
namespace {

const std::string kRoutePrefix = "route:";

// Routes see every problem as an ordinary convolution. For a transposed layer that is the one
// whose input is the layer's output.
std::optional<Problem> as_route_sees(const Problem& problem) {
  Problem p = problem.lifted();
  p.alignment = Problem().alignment;
  if (!p.transposed) return p;
  const Shape input = p.shape(kInput), output = p.shape(kOutput);
  std::copy(output.begin(), output.end(), p.input.begin());
  p.transposed = false;
  p.output_padding = {};
  if (p.pass != Pass::BackwardFilter) {
    p.pass = p.pass == Pass::Forward ? Pass::BackwardData : Pass::Forward;
  }
  // Output padding past the stride has no such counterpart.
  return p.shape(kOutput) == input ? std::optional(p) : std::nullopt;
}

class RouteAlgorithm final : public Algorithm {
 public:
  RouteAlgorithm(const Route& route, const Problem& seen, bool transposed,
                 std::unique_ptr<Algorithm> inner)
      : route_(route), problem_(seen), transposed_(transposed), inner_(std::move(inner)) {
    id = kRoutePrefix + route.name + (inner_ ? "/" + inner_->id : "");
    backend = "route";
    notes = route.notes(seen) | (inner_ ? inner_->notes : 0);
  }

  at::Tensor run(const Tensors& given) const override {
    Tensors tensors = given;
    if (transposed_) std::swap(tensors[kInput], tensors[kOutput]);
    tensors[problem_.result()] = at::Tensor();
    return packed(route_.run(problem_, tensors, inner_.get()), problem_.channels_last);
  }

  int64_t cudnn_workspace_bytes() const override {
    return inner_ ? inner_->cudnn_workspace_bytes() : 0;
  }

 private:
  const Route& route_;
  Problem problem_;
  bool transposed_;
  std::unique_ptr<Algorithm> inner_;
};

}  // namespace

Catalog& Factory::catalog() {
  if (device_ < 0) throw Refused("it runs on the CPU, where there is no cuDNN");
  if (!catalog_) {
    catalog_.emplace(problem_, Target{current_cudnn_handle(), nullptr},
                     device_architecture(device_));
  }
  return *catalog_;
}

std::unique_ptr<Algorithm> Factory::make_route(const std::string& selector) {
  const size_t slash = selector.find('/');
  const std::string name = selector.substr(0, slash).substr(kRoutePrefix.size());
  const std::string inner_selector = slash == std::string::npos ? "" : selector.substr(slash + 1);
  const auto found = all_routes().find(name);
  if (found == all_routes().end()) throw Refused("there is no route named '" + name + "'");
  const Route& route = found->second;
  const auto seen = as_route_sees(problem_);
  if (!seen) throw Refused("routes need output padding smaller than the stride");
  if (!route.applies(*seen)) throw Refused("this route needs " + route.needs);
  if (!route.inner && !inner_selector.empty()) throw Refused("this route has no inner algorithm");
  return std::make_unique<RouteAlgorithm>(
      route, *seen, problem_.transposed,
      route.inner ? Factory(route.inner(*seen), device_).make(inner_selector) : nullptr);
}

void Factory::offer(const std::string& selector, const Taker& take, const Objection& object) {
  std::string reason;
  const auto insist = [&](const std::string& id, Notes notes) {
    std::string objection = broken_setting(problem_, notes);
    if (objection.empty() && object) objection = object(id, notes);
    if (!objection.empty()) throw Refused(objection);
  };
  const auto attempt = [&](auto build) {
    try {
      std::unique_ptr<Algorithm> algorithm = build();
      insist(algorithm->id, algorithm->notes);
      return take(std::move(algorithm));
    } catch (const Refused& refusal) {
      if (reason.empty()) reason = refusal.what();
      return false;
    }
  };
  const auto attempt_cudnn = [&](const std::string& id, Notes notes) {
    return attempt([&] {
      insist(id, notes);
      return wrap_runner(problem_, catalog().build(id));
    });
  };

  bool taken = false;
  if (selector == kNative || (selector.empty() && device_ < 0)) {
    taken = attempt([&] { return make_native(problem_); });
  } else if (selector.starts_with(kRoutePrefix)) {
    taken = attempt([&] { return make_route(selector); });
  } else if (selector.empty()) {
    taken = catalog().visit_eligible(attempt_cudnn);
  } else {
    taken = catalog().visit_selected(selector, attempt_cudnn);
  }
  if (!taken) throw Refused(reason.empty() ? "cuDNN has no such algorithm for it" : reason);
}

std::unique_ptr<Algorithm> Factory::make(const std::string& selector) {
  std::unique_ptr<Algorithm> made;
  offer(selector, [&](std::unique_ptr<Algorithm> algorithm) {
    made = std::move(algorithm);
    return true;
  });
  return made;
}

std::vector<Candidate> Factory::route_candidates(size_t engines) {
  std::vector<Candidate> found;
  const auto add = [&](const std::string& id, Notes notes) {
    if (std::any_of(found.begin(), found.end(), [&](auto& c) { return c.id == id; })) return;
    found.push_back({id, notes, {}, "", "", std::nullopt});
  };
  add(kNative, 0);
  const auto seen = as_route_sees(problem_);
  for (const auto& entry : all_routes()) {
    const Route& route = entry.second;
    if (!seen || !route.applies(*seen)) continue;
    const std::string id = kRoutePrefix + route.name;
    const size_t before = found.size();
    if (!route.inner) {
      add(id, route.notes(*seen));
    } else if (device_ < 0) {
      add(id + "/" + kNative, route.notes(*seen));
    } else {
      try {
        Factory(route.inner(*seen), device_)
            .catalog()
            .visit_eligible([&](auto& inner, Notes notes) {
              add(id + "/" + inner, route.notes(*seen) | notes);
              return found.size() - before >= engines;
            });
      } catch (const Refused& refusal) {
        add(id, route.notes(*seen));
        found.back().refusal = refusal.what();
      }
    }
  }
  return found;
}

}  // namespace convscope
