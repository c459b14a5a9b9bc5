// Everything that cuDNN offers for one problem, and the way from an id to a Runner.
#pragma once

#include <functional>
#include <memory>

#include "core/runner.h"
#include "cudnn/engines.h"
#include "cudnn/policy.h"

namespace convscope {

// Asks cuDNN lazily and remembers the answers. Belongs to one thread.
class Catalog {
 public:
  // Return true to stop.
  using Visitor = std::function<bool(const AlgorithmId& id, Notes notes)>;

  Catalog(const Problem& problem, Target target, int architecture);

  const Policy& policy() const { return policy_; }

  // Lists A, fallback and B merged, then the legacy list, which is left out only if neither the
  // caller nor PyTorch wants it. Builds no plan, so it is quick.
  std::vector<Candidate> candidates(bool with_legacy);
  std::vector<Engine> engines();

  // Visits, best first, the algorithms that `selector` may stand for, ranked by cuDNN or not.
  // Returns whether it was stopped.
  bool visit(const Selector& selector, const Visitor& visitor);

  // Exactly this engine configuration or legacy algorithm, if the policy permits. Throws Refused.
  // `at_once` is as in Selector.
  std::unique_ptr<Runner> build(const AlgorithmId& id, bool at_once = false);
  // The first that builds of those `selector` may stand for.
  std::unique_ptr<Runner> build(const Selector& selector);

 private:
  const Graph& graph();
  const std::vector<EngineConfig>& ranked(List list);
  std::vector<const EngineConfig*> every_ranked();
  std::vector<Candidate> legacy_candidates();

  bool visit_heuristic(const Visitor& visitor);
  bool visit_engine(const Selector& selector, const Visitor& visitor);
  bool visit_family(const Selector& selector, const Visitor& visitor);
  std::unique_ptr<Runner> build_engine(const AlgorithmId& id, bool at_once);

  Problem problem_;
  Target target_;
  Policy policy_;
  std::optional<Graph> graph_;
  std::map<List, std::vector<EngineConfig>> ranked_;
};

}  // namespace convscope
