#include "cudnn/catalog.h"

#include <algorithm>
#include <ranges>

#include "cudnn/legacy.h"
#include "cudnn/plan.h"

namespace convscope {
namespace {

constexpr List kEngineLists[] = {List::A, List::Fallback, List::B};

// An engine that no list ranks is tried without knobs, then with each knob walked through its
// first values while the others stay at their minimum.
constexpr int64_t kValuesTriedPerKnob = 16;

std::vector<AlgorithmId> guesses_for(const Engine& engine) {
  std::vector<AlgorithmId> guesses = {AlgorithmId::of_engine({engine.index, {}})};
  AlgorithmId lowest = guesses.front();
  for (const KnobRange& knob : engine.knobs) lowest.choice.knobs[knob.type] = knob.minimum;
  if (!engine.knobs.empty()) guesses.push_back(lowest);
  for (const KnobRange& knob : engine.knobs) {
    for (int64_t step = 1; step < kValuesTriedPerKnob; ++step) {
      const int64_t value = knob.minimum + step * std::max<int64_t>(knob.stride, 1);
      if (value > knob.maximum) break;
      guesses.emplace_back(lowest).choice.knobs[knob.type] = value;
    }
  }
  return guesses;
}

Candidate& enlist(std::vector<Candidate>& found, const AlgorithmId& id, Notes notes, List list,
                  int place) {
  const auto known = std::ranges::find(found, id, &Candidate::id);
  Candidate& candidate = known == found.end() ? found.emplace_back(Candidate{id, notes}) : *known;
  candidate.ranks.emplace(list, place);
  return candidate;
}

}  // namespace

Catalog::Catalog(const Problem& problem, Target target, int architecture)
    : problem_(problem), target_(std::move(target)), policy_(problem, architecture) {}

const Graph& Catalog::graph() {
  if (!graph_) graph_.emplace(problem_, target_);
  return *graph_;
}

const std::vector<EngineConfig>& Catalog::ranked(List list) {
  if (!ranked_.contains(list)) ranked_.emplace(list, ranked_configs(graph(), list));
  return ranked_.at(list);
}

std::vector<const EngineConfig*> Catalog::every_ranked() {
  std::vector<const EngineConfig*> configs;
  for (List list : kEngineLists) {
    for (const EngineConfig& config : ranked(list)) configs.push_back(&config);
  }
  return configs;
}

std::vector<Candidate> Catalog::legacy_candidates() {
  std::vector<Candidate> found;
  if (!target_.handle) return found;
  int place = 0;
  const auto add = [&](const LegacyChoice& choice) -> Candidate& {
    return enlist(found, choice.id(problem_), choice.notes(problem_), List::Legacy, ++place);
  };
  if (problem_.deterministic && policy_.heuristic_order().front() == List::Legacy) {
    add(LegacyChoice::usual(problem_));
  }
  try {
    for (const LegacyResult& result : legacy_get(target_.handle, problem_)) {
      Candidate& candidate = add(result.choice);
      if (result.status == CUDNN_STATUS_SUCCESS) {
        candidate.workspace_bytes = result.workspace_bytes;
      } else if (!candidate.workspace_bytes) {
        candidate.refusal = cudnnGetErrorString(result.status);
      }
    }
  } catch (const Refused& refusal) {
    if (!refusal.is_lasting()) throw;
    for (const LegacyChoice& choice : LegacyChoice::all(problem_)) {
      add(choice).refusal = refusal.what();
    }
  }
  return found;
}

std::vector<Candidate> Catalog::candidates(bool with_legacy) {
  std::vector<Candidate> found;
  for (List list : kEngineLists) {
    int place = 0;
    for (const EngineConfig& config : ranked(list)) {
      enlist(found, config.id, config.notes, list, ++place);
    }
  }
  if (with_legacy || policy_.heuristic_order().front() == List::Legacy) {
    std::ranges::move(legacy_candidates(), std::back_inserter(found));
  }
  return found;
}

std::vector<Engine> Catalog::engines() {
  std::vector<Engine> found = all_engines(graph());
  for (Engine& engine : found) {
    engine.exclusion = policy_.exclusion(AlgorithmId::of_engine({engine.index, {}}), engine.notes);
  }
  return found;
}

bool Catalog::visit_heuristic(const Visitor& visitor) {
  const auto offer = [&](const auto& entry) {
    return policy_.exclusion(entry.id, entry.notes).empty() && visitor(entry.id, entry.notes);
  };
  for (List list : policy_.heuristic_order()) {
    if (list == List::Legacy) {
      return std::ranges::any_of(legacy_candidates(),
                                 [&](const Candidate& c) { return c.refusal.empty() && offer(c); });
    }
    // A whole list takes cuDNN some twenty times as long as its head, where most callers stop.
    std::vector<EngineConfig> head;
    if (!ranked_.contains(list)) head = ranked_configs(graph(), list, 1);
    if (std::ranges::any_of(head, offer) ||
        std::ranges::any_of(ranked(list) | std::views::drop(head.size()), offer)) {
      return true;
    }
  }
  return false;
}

bool Catalog::visit_engine(const Selector& selector, const Visitor& visitor) {
  const AlgorithmId& named = selector.pattern;
  if (selector.at_once) return visitor(named, notes_of_engine(graph(), named.choice.engine));
  if (!named.choice.knobs.empty()) return visitor(named, 0);
  // An id that cannot run goes on as a selector, since people edit picks by hand.
  if (selector.exact && visitor(named, 0)) return true;
  const Engine engine = engine_at(graph(), named.choice.engine);
  if (engine.refusal.empty() && engine.knobs.empty()) return visitor(named, engine.notes);

  auto configs = every_ranked();
  std::erase_if(configs, [&](auto* config) { return config->id.choice.engine != engine.index; });
  // `eng3` is also the whole id of engine 3 with no knobs set, if cuDNN lists it so.
  std::ranges::stable_partition(configs, [&](auto* config) { return config->id == named; });
  return std::ranges::any_of(configs, [&](auto* c) { return visitor(c->id, c->notes); }) ||
         std::ranges::any_of(guesses_for(engine),
                             [&](auto& guess) { return visitor(guess, engine.notes); });
}

// A family leaves the choice to us, so it keeps to what PyTorch would allow.
bool Catalog::visit_family(const Selector& selector, const Visitor& visitor) {
  if (!selector.concerns(problem_)) throw Refused("TF32 is for float32 alone");
  const auto offer = [&](const AlgorithmId& id, Notes notes) {
    return selector.selects(id, notes) && policy_.exclusion(id, notes).empty() &&
           visitor(id, notes);
  };
  for (const EngineConfig* config : every_ranked()) {
    if (offer(config->id, config->notes)) return true;
  }
  for (const Engine& engine : all_engines(graph())) {
    if (!engine.refusal.empty()) continue;
    for (const AlgorithmId& guess : guesses_for(engine)) {
      if (offer(guess, engine.notes)) return true;
    }
  }
  return target_.handle && std::ranges::any_of(LegacyChoice::all(problem_), [&](auto& choice) {
           return offer(choice.id(problem_), choice.notes(problem_));
         });
}

bool Catalog::visit(const Selector& selector, const Visitor& visitor) {
  if (selector.is_heuristic()) return visit_heuristic(visitor);
  if (selector.family && selector.pattern.routes.empty()) return visit_family(selector, visitor);
  if (!selector.pattern.is_cudnn()) throw Refused(selector.text + " is not one of cuDNN's");
  if (selector.pattern.kind == AlgorithmId::Kind::Engine) return visit_engine(selector, visitor);
  const LegacyChoice choice = LegacyChoice::named(problem_, selector.pattern);
  return visitor(choice.id(problem_), choice.notes(problem_));
}

std::unique_ptr<Runner> Catalog::build_engine(const AlgorithmId& id, bool at_once) {
  try {
    return std::make_unique<Plan>(graph(), make_config(graph(), id.choice));
  } catch (const Refused&) {
    if (at_once) throw;
    // The heuristics can hand out knob values that cuDNN rejects when they are set by hand.
    for (const EngineConfig* config : every_ranked()) {
      if (config->id == id) return std::make_unique<Plan>(graph(), *config);
    }
    throw;
  }
}

std::unique_ptr<Runner> Catalog::build(const AlgorithmId& id, bool at_once) {
  const auto insist = [&](Notes notes) {
    if (const auto reason = policy_.prohibition(id, notes); !reason.empty()) throw Refused(reason);
  };
  insist(0);  // its notes are known only once it is built
  std::unique_ptr<Runner> runner;
  if (id.kind == AlgorithmId::Kind::Engine) {
    runner = build_engine(id, at_once);
  } else if (problem_.bias == Bias::Fused) {
    throw Refused("only the graph API's engines take a fused bias");
  } else if (target_.handle) {
    runner = make_legacy_runner(target_.handle, problem_, LegacyChoice::named(problem_, id));
  } else {
    throw Refused("the legacy API needs a real GPU");
  }
  insist(runner->notes);
  return runner;
}

std::unique_ptr<Runner> Catalog::build(const Selector& selector) {
  std::unique_ptr<Runner> runner;
  Refusals refusals;
  visit(selector, [&](const AlgorithmId& id, Notes) {
    try {
      runner = build(id, selector.at_once);
    } catch (const Refused& refusal) {
      refusals.add(refusal);
    }
    return runner != nullptr;
  });
  if (!runner) throw refusals.verdict();
  return runner;
}

}  // namespace convscope
