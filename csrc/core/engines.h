// The graph API's engines: their ids, their knobs, and cuDNN's rankings of them.
#pragma once

#include <map>
#include <optional>

#include "core/graph.h"
#include "core/notes.h"

namespace convscope {

// An engine with knob values, written `eng46_k2=4_k5=2`. Knob types stay integers: the enum grows.
struct EngineChoice {
  int64_t engine = 0;
  std::map<int64_t, int64_t> knobs;

  static std::optional<EngineChoice> parse(const std::string& id);
  std::string id() const;
};

struct EngineConfig {
  EngineChoice choice;
  Notes notes = 0;
  Descriptor descriptor;
};

struct KnobRange {
  int64_t type, minimum, maximum, stride;
};

struct Engine {
  int64_t index = 0;
  Notes notes = 0;
  std::vector<KnobRange> knobs;
  std::string refusal;    // why it cannot take this problem; empty if it can
  std::string exclusion;  // why PyTorch would not pick it; Catalog fills this in

  Json to_json() const;
};

enum class Heuristic { A, B, Fallback };

// Best first; all, or the first `most`. A list that cuDNN cannot make for this problem is empty.
std::vector<EngineConfig> ranked_configs(const Graph& graph, Heuristic heuristic, int most = -1);
std::vector<Engine> all_engines(const Graph& graph);

EngineConfig make_config(const Graph& graph, const EngineChoice& choice);
EngineConfig config_of_plan(RawDescriptor plan);

}  // namespace convscope
