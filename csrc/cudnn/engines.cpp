#include "cudnn/engines.h"

namespace convscope {
namespace {

// Room for knobs and notes that the loaded cuDNN has and our headers do not.
constexpr int64_t kMostKnobs = 64;
constexpr int64_t kMostNotes = 32;
// Each possible knob costs a descriptor, for every entry of every list.
constexpr int64_t kUsualKnobs = 16;

Notes engine_notes(const Descriptor& engine) {
  Notes notes = 0;
  for (int note : read_values<int>(engine.raw(), CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                   CUDNN_TYPE_NUMERICAL_NOTE, kMostNotes)) {
    if (note >= 0 && note < kNumericalNoteBits) notes |= 1u << note;
  }
  for (int note : read_values<int>(engine.raw(), CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                   CUDNN_TYPE_BEHAVIOR_NOTE, kMostNotes)) {
    if (note == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) notes |= kRuntimeCompiled;
  }
  return notes;
}

int64_t knob_type(const Descriptor& knob, Attribute name) {
  return read_values<int>(knob.raw(), name, CUDNN_TYPE_KNOB_TYPE, 1).at(0);
}

EngineConfig read_config(Descriptor config) {
  const Descriptor engine =
      read_child(config.raw(), CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  EngineChoice choice{read_integer(engine.raw(), CUDNN_ATTR_ENGINE_GLOBAL_INDEX), {}};
  const auto read_knobs = [&](int64_t most) {
    return read_children(config.raw(), CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                         CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, most);
  };
  auto knobs = read_knobs(kUsualKnobs);
  if (knobs.size() == kUsualKnobs) knobs = read_knobs(kMostKnobs);
  for (const Descriptor& knob : knobs) {
    choice.knobs[knob_type(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE)] =
        read_integer(knob.raw(), CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE);
  }
  return {AlgorithmId::of_engine(std::move(choice)), engine_notes(engine), std::move(config)};
}

int64_t engine_count(const Graph& graph) {
  return read_integer(graph.descriptor().raw(), CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
}

Descriptor make_engine(const Graph& graph, int64_t index) {
  if (const int64_t count = engine_count(graph); index >= count) {
    throw Refused("this pass has engines 0 to " + std::to_string(count - 1));
  }
  Descriptor engine(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  engine.set(CUDNN_ATTR_ENGINE_OPERATION_GRAPH, graph.descriptor());
  engine.set(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, index);
  if (graph.target().properties)
    engine.set(CUDNN_ATTR_ENGINE_DEVICEPROP, *graph.target().properties);
  engine.finalize("engine");
  return engine;
}

}  // namespace

Json Engine::to_json() const {
  std::vector<Json> ranges;
  for (const KnobRange& knob : knobs) {
    ranges.push_back(Json::object({{"type", knob.type},
                                   {"minimum", knob.minimum},
                                   {"maximum", knob.maximum},
                                   {"stride", knob.stride}}));
  }
  return Json::object({{"id", AlgorithmId::of_engine({index, {}}).text()},
                       {"notes", note_names(notes)},
                       {"knobs", ranges},
                       {"refusal", Json::or_null(refusal)},
                       {"exclusion", Json::or_null(exclusion)}});
}

std::vector<EngineConfig> ranked_configs(const Graph& graph, List list, int most) {
  // INSTANT is the name under which PyTorch asks for mode A.
  constexpr cudnnBackendHeurMode_t modes[] = {CUDNN_HEUR_MODE_INSTANT, CUDNN_HEUR_MODE_FALLBACK,
                                              CUDNN_HEUR_MODE_B};
  Descriptor query(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  query.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph.descriptor());
  query.set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &modes[static_cast<size_t>(list)]);
  if (graph.target().properties) {
    query.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *graph.target().properties);
  }
  std::vector<Descriptor> results;
  try {
    query.finalize("heuristics");
    results = read_children(query.raw(), CUDNN_ATTR_ENGINEHEUR_RESULTS,
                            CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, most);
  } catch (const Refused& refusal) {
    // An empty list is remembered, so one bad moment must not pass for it. B is only a second
    // opinion, and must not stand in the way of the others.
    if (!refusal.is_lasting() && list != List::B) throw;
    return {};
  }
  std::vector<EngineConfig> configs;
  for (Descriptor& result : results) configs.push_back(read_config(std::move(result)));
  return configs;
}

Notes notes_of_engine(const Graph& graph, int64_t index) {
  return engine_notes(make_engine(graph, index));
}

Engine engine_at(const Graph& graph, int64_t index) {
  Engine engine;
  engine.index = index;
  try {
    const Descriptor descriptor = make_engine(graph, index);
    engine.notes = engine_notes(descriptor);
    for (const Descriptor& knob : read_children(descriptor.raw(), CUDNN_ATTR_ENGINE_KNOB_INFO,
                                                CUDNN_BACKEND_KNOB_INFO_DESCRIPTOR, kMostKnobs)) {
      engine.knobs.push_back({knob_type(knob, CUDNN_ATTR_KNOB_INFO_TYPE),
                              read_integer(knob.raw(), CUDNN_ATTR_KNOB_INFO_MINIMUM_VALUE),
                              read_integer(knob.raw(), CUDNN_ATTR_KNOB_INFO_MAXIMUM_VALUE),
                              read_integer(knob.raw(), CUDNN_ATTR_KNOB_INFO_STRIDE)});
    }
  } catch (const Refused& refusal) {
    engine.refusal = refusal.what();
  }
  return engine;
}

std::vector<Engine> all_engines(const Graph& graph) {
  std::vector<Engine> engines;
  for (int64_t index = 0, count = engine_count(graph); index < count; ++index) {
    engines.push_back(engine_at(graph, index));
  }
  return engines;
}

EngineConfig make_config(const Graph& graph, const EngineChoice& choice) {
  const Descriptor engine = make_engine(graph, choice.engine);
  std::vector<Descriptor> knobs;
  for (const auto& [type, value] : choice.knobs) {
    const int narrow_type = static_cast<int>(type);
    Descriptor& knob = knobs.emplace_back(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR);
    knob.set(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE, 1, &narrow_type);
    knob.set(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, value);
    knob.finalize("knob");
  }
  Descriptor config(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  config.set(CUDNN_ATTR_ENGINECFG_ENGINE, engine);
  if (!knobs.empty()) config.set(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, knobs);
  config.finalize("engine configuration");
  return {AlgorithmId::of_engine(choice), engine_notes(engine), std::move(config)};
}

EngineConfig config_of_plan(RawDescriptor plan) {
  return read_config(read_child(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                                CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
}

}  // namespace convscope
