#include "core/policy.h"

#include "core/engines.h"

namespace convscope {

Policy& policy() {
  static Policy* const instance = new Policy;  // other threads may read it while the process exits
  return *instance;
}

std::string broken_setting(const Problem& problem, Notes notes) {
  if (problem.deterministic && (notes & kNondeterministic)) {
    return "it is nondeterministic, and determinism is on";
  }
  if (problem.forbids_tf32() && (notes & (kTensorCore | kDownConverts))) {
    return "it uses tensor cores, and TF32 is off";
  }
  return "";
}

std::string exclusion(const Problem& problem, int architecture, const std::string& id,
                      Notes notes) {
  if (std::string broken = broken_setting(problem, notes); !broken.empty()) return broken;
  if (notes & kDownConverts) return "it down-converts its inputs";
  const auto choice = EngineChoice::parse(id);
  for (const Erratum& erratum : policy().errata) {
    if (choice && erratum.engine == choice->engine && erratum.operation == operation_of(problem) &&
        (!erratum.rank || erratum.rank == problem.rank) &&
        (!erratum.architecture || erratum.architecture == architecture)) {
      return "PyTorch bans this engine here";
    }
  }
  return "";
}

}  // namespace convscope
