#include "core/catalog.h"

#include <algorithm>
#include <ranges>

#include "core/legacy.h"
#include "core/plan.h"
#include "core/policy.h"

namespace convscope {
namespace {

constexpr std::pair<Heuristic, const char*> kLists[] = {
    {Heuristic::A, "A"}, {Heuristic::Fallback, "fallback"}, {Heuristic::B, "B"}};

// An engine that no list ranks is tried without knobs, then with each knob walked through its
// first values while the others stay at their minimum.
constexpr int64_t kValuesTriedPerKnob = 16;

std::vector<EngineChoice> guesses_for(const Engine& engine) {
  std::vector<EngineChoice> guesses = {{engine.index, {}}};
  EngineChoice lowest{engine.index, {}};
  for (const KnobRange& knob : engine.knobs) lowest.knobs[knob.type] = knob.minimum;
  if (!engine.knobs.empty()) guesses.push_back(lowest);
  for (const KnobRange& knob : engine.knobs) {
    for (int64_t step = 1; step < kValuesTriedPerKnob; ++step) {
      const int64_t value = knob.minimum + step * std::max<int64_t>(knob.stride, 1);
      if (value > knob.maximum) break;
      guesses.push_back(lowest);
      guesses.back().knobs[knob.type] = value;
    }
  }
  return guesses;
}

}  // namespace

Json Candidate::to_json() const {
  std::vector<Json> places;
  for (const auto& [list, place] : ranks) places.push_back(std::vector<Json>{list, place});
  return Json::object({{"id", id},
                       {"notes", note_names(notes)},
                       {"ranks", places},
                       {"exclusion", Json::or_null(exclusion)},
                       {"refusal", Json::or_null(refusal)},
                       {"workspace", workspace_bytes}});
}

bool selects(const std::string& selector, const std::string& id, Notes notes) {
  if (const Notes family = note_named(selector)) return notes & family;
  if (id.rfind(selector, 0) != 0) return false;
  if (id.size() == selector.size()) return true;
  const char next = id[selector.size()];
  const bool bare_engine = selector.rfind("eng", 0) == 0 && selector.find('_') == std::string::npos;
  return (bare_engine && next == '_') || next == '+' || next == '/' || next == ':';
}

Catalog::Catalog(const Problem& problem, Target target, int architecture)
    : problem_(problem), target_(std::move(target)), architecture_(architecture) {}

const Graph& Catalog::graph() {
  if (!graph_) graph_.emplace(problem_, target_);
  return *graph_;
}

const std::vector<EngineConfig>& Catalog::ranked(Heuristic heuristic) {
  auto& list = ranked_[static_cast<size_t>(heuristic)];
  if (!list) list = ranked_configs(graph(), heuristic);
  return *list;
}

std::vector<const EngineConfig*> Catalog::every_ranked() {
  std::vector<const EngineConfig*> configs;
  for (const auto& list : kLists) {
    for (const EngineConfig& config : ranked(list.first)) configs.push_back(&config);
  }
  return configs;
}

std::vector<Candidate> Catalog::candidates(bool with_legacy) {
  std::vector<Candidate> found;
  const auto add = [&](const std::string& id, Notes notes, const char* list,
                       int place) -> Candidate& {
    auto known = std::find_if(found.begin(), found.end(), [&](auto& c) { return c.id == id; });
    Candidate& candidate = known == found.end() ? found.emplace_back() : *known;
    candidate.id = id;
    candidate.notes = notes;
    candidate.exclusion = exclusion(problem_, architecture_, id, notes);
    if (candidate.ranks.empty() || candidate.ranks.back().first != list) {
      candidate.ranks.emplace_back(list, place);
    }
    return candidate;
  };
  for (const auto& [heuristic, name] : kLists) {
    int place = 0;
    for (const EngineConfig& config : ranked(heuristic)) {
      add(config.choice.id(), config.notes, name, ++place);
    }
  }
  if (!with_legacy || !target_.handle) return found;
  try {
    int place = 0;
    for (const LegacyResult& result : legacy_get(target_.handle, problem_)) {
      Candidate& candidate =
          add(result.choice.id(problem_), result.choice.notes(problem_), "legacy", ++place);
      if (result.status == CUDNN_STATUS_SUCCESS) {
        candidate.workspace_bytes = result.workspace_bytes;
      } else if (!candidate.workspace_bytes) {
        candidate.refusal = cudnnGetErrorString(result.status);
      }
    }
  } catch (const Refused& refusal) {
    int place = 0;
    for (const LegacyChoice& choice : LegacyChoice::all(problem_)) {
      add(choice.id(problem_), choice.notes(problem_), "legacy", ++place).refusal = refusal.what();
    }
  }
  return found;
}

std::vector<Engine> Catalog::engines() {
  std::vector<Engine> found = all_engines(graph());
  for (Engine& engine : found) {
    engine.exclusion =
        exclusion(problem_, architecture_, EngineChoice{engine.index, {}}.id(), engine.notes);
  }
  return found;
}

bool Catalog::visit_eligible(const Visitor& visit) {
  const auto offer = [&](const EngineConfig& config) {
    const std::string id = config.choice.id();
    return exclusion(problem_, architecture_, id, config.notes).empty() && visit(id, config.notes);
  };
  for (Heuristic list : {policy().heuristic_b ? Heuristic::B : Heuristic::A, Heuristic::Fallback}) {
    // A whole list takes cuDNN some twenty times as long as its head, where most callers stop.
    const auto head = ranked_configs(graph(), list, 1);
    if (!head.empty() && offer(head[0])) return true;
    for (const EngineConfig& config : ranked(list) | std::views::drop(head.size())) {
      if (offer(config)) return true;
    }
  }
  return false;
}

bool Catalog::visit_selected(const std::string& selector, const Visitor& visit) {
  if (is_legacy_id(selector)) {
    const LegacyChoice choice = LegacyChoice::parse(problem_, selector);
    return visit(choice.id(problem_), choice.notes(problem_));
  }
  const auto named = EngineChoice::parse(selector);
  if (named && !named->knobs.empty()) return visit(named->id(), 0);
  if (!named && !note_named(selector)) throw Refused("'" + selector + "' is not an algorithm id");

  // A family leaves the choice to us, so it keeps to what PyTorch would allow.
  const auto offer = [&](const std::string& id, Notes notes) {
    return selects(selector, id, notes) &&
           (named || exclusion(problem_, architecture_, id, notes).empty()) && visit(id, notes);
  };
  auto configs = every_ranked();
  // `eng3` is also the full id of engine 3 without knobs, if cuDNN lists it so.
  std::stable_partition(configs.begin(), configs.end(),
                        [&](const EngineConfig* c) { return c->choice.id() == selector; });
  for (const EngineConfig* config : configs) {
    if (offer(config->choice.id(), config->notes)) return true;
  }
  if (named) {
    try {
      make_config(graph(), *named);
    } catch (const Refused&) {
      if (visit(selector, 0)) return true;  // lets the caller hear cuDNN's reason
    }
  }
  for (const Engine& engine : all_engines(graph())) {
    if (!engine.refusal.empty()) continue;
    for (const EngineChoice& guess : guesses_for(engine)) {
      if (offer(guess.id(), engine.notes)) return true;
    }
  }
  if (named || !target_.handle) return false;
  for (const LegacyChoice& choice : LegacyChoice::all(problem_)) {
    if (offer(choice.id(problem_), choice.notes(problem_))) return true;
  }
  return false;
}

std::unique_ptr<Runner> Catalog::build(const std::string& id) {
  if (is_legacy_id(id)) {
    if (!target_.handle) throw Refused("the legacy API needs a real GPU");
    return make_legacy_runner(target_.handle, problem_, LegacyChoice::parse(problem_, id));
  }
  const auto choice = EngineChoice::parse(id);
  if (!choice) throw Refused("'" + id + "' is not an algorithm id");
  try {
    return std::make_unique<Plan>(graph(), make_config(graph(), *choice));
  } catch (const Refused&) {
    // The heuristics can hand out knob values that cuDNN rejects when they are set by hand.
    for (const EngineConfig* config : every_ranked()) {
      if (config->choice.id() == choice->id()) return std::make_unique<Plan>(graph(), *config);
    }
    throw;
  }
}

std::unique_ptr<Runner> Catalog::build_selected(const std::string& selector) {
  std::unique_ptr<Runner> runner;
  std::string reason;
  const Visitor attempt = [&](const std::string& id, Notes) {
    try {
      runner = build(id);
    } catch (const Refused& refusal) {
      if (reason.empty()) reason = refusal.what();
    }
    return runner != nullptr;
  };
  selector.empty() ? visit_eligible(attempt) : visit_selected(selector, attempt);
  if (!runner) throw Refused(reason.empty() ? "cuDNN has no such algorithm for it" : reason);
  return runner;
}

}  // namespace convscope
