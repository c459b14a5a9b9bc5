// Everything that cuDNN offers for one problem, and the way from a text id to a Runner.
#pragma once

#include <functional>
#include <memory>

#include "core/engines.h"
#include "core/runner.h"

namespace convscope {

struct Candidate {
  std::string id;
  Notes notes = 0;
  std::vector<std::pair<std::string, int>> ranks;  // list name, and place in it from 1
  std::string exclusion;                           // why PyTorch would not pick it
  std::string refusal;                             // why cuDNN will not run it
  std::optional<int64_t> workspace_bytes;

  Json to_json() const;
};

// Does `selector` (an id, a bare engine, a legacy name or a family) cover this algorithm?
bool selects(const std::string& selector, const std::string& id, Notes notes);

// Asks cuDNN lazily and remembers the answers. Belongs to one thread.
class Catalog {
 public:
  // Return true to stop.
  using Visitor = std::function<bool(const std::string& id, Notes notes)>;

  Catalog(const Problem& problem, Target target, int architecture);

  // Lists A, fallback and B merged, then the legacy list. Builds no plan, so it is quick.
  std::vector<Candidate> candidates(bool with_legacy);
  std::vector<Engine> engines();

  // Visits, best first, what PyTorch's heuristic mode would try. Returns whether it was stopped.
  bool visit_eligible(const Visitor& visit);
  // Likewise for the algorithms that `selector` may stand for, ranked by cuDNN or not.
  bool visit_selected(const std::string& selector, const Visitor& visit);

  // Exactly this engine configuration or legacy algorithm. Throws Refused.
  std::unique_ptr<Runner> build(const std::string& id);
  // The first that builds of those `selector` may stand for; if it is empty, of the eligible.
  std::unique_ptr<Runner> build_selected(const std::string& selector);

 private:
  const Graph& graph();
  const std::vector<EngineConfig>& ranked(Heuristic heuristic);
  std::vector<const EngineConfig*> every_ranked();

  Problem problem_;
  Target target_;
  int architecture_;
  std::optional<Graph> graph_;
  std::array<std::optional<std::vector<EngineConfig>>, 3> ranked_;
};

}  // namespace convscope
