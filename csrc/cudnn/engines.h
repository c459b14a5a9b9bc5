// The graph API's engines: their knobs, and cuDNN's rankings of them.
#pragma once

#include "core/candidate.h"
#include "cudnn/graph.h"

namespace convscope {

struct EngineConfig {
  AlgorithmId id;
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

// Best first; all, or the first `most`. A list that cuDNN cannot make for this problem is empty.
std::vector<EngineConfig> ranked_configs(const Graph& graph, List list, int most = -1);
Notes notes_of_engine(const Graph& graph, int64_t index);  // throws Refused
Engine engine_at(const Graph& graph, int64_t index);
std::vector<Engine> all_engines(const Graph& graph);

EngineConfig make_config(const Graph& graph, const EngineChoice& choice);
EngineConfig config_of_plan(RawDescriptor plan);

}  // namespace convscope
