#include "force/first_use.h"

#include "algorithms/test_tensors.h"
#include "aten/device.h"
#include "core/errors.h"
#include "core/operation.h"

namespace convscope {
namespace {

constexpr size_t kMostVerdicts = 100'000;
constexpr const char* kLosesWarning = "turns some NaN or Inf into finite numbers";

// What is the matter with the algorithm; empty if nothing. Throws Refused if that is not known.
std::string finding_for(std::string key, const Call& call, c10::function_ref<std::string()> find) {
  static auto& known = *new std::unordered_map<std::string, std::string>;
  key += static_cast<char>(call.device);
  {
    const std::lock_guard lock(state_mutex());
    if (const auto found = known.find(key); found != known.end()) return found->second;
  }
  if (is_capturing(call.device)) throw Refused("a CUDA graph is being captured");
  std::string finding;
  refusing_on_failure([&] { finding = find(); });
  const std::lock_guard lock(state_mutex());
  if (known.size() >= kMostVerdicts) known.clear();
  return known[key] = finding;
}

}  // namespace

void warn_if_faulty(const Algorithm& algorithm, const Decision& decision,
                    const CallContext& context, const Call& call) {
  const std::string key = std::string(call.problem.bytes()) + algorithm.id.text();
  if (!decision.rule->first_time_here(key)) return;
  std::string finding;
  try {
    finding = finding_for(key, call, [&]() -> std::string {
      const Verdict verdict = TestTensors(call.problem, call.device).check(algorithm);
      if (!verdict.fault.empty()) return "gives wrong results: " + verdict.fault;
      return verdict.notes & kLosesNonFinite ? kLosesWarning : "";
    });
  } catch (const Refused& refusal) {
    finding = std::string("could not be checked: ") + refusal.what();
  }
  if (finding.empty()) return;
  TORCH_WARN("convscope: for ", describe_site(*decision.rule, context, call), ", ",
             algorithm.id.text(), " ", finding);
}

bool loses_non_finite(const Algorithm& algorithm, const Call& call) {
  const Problem& p = call.problem;
  const std::string id = algorithm.id.text();
  const std::string key = id + ' ' + name_of(p.dtype) + static_cast<char>(p.channels_last) +
                          static_cast<char>(operation_of(p));
  try {
    return !finding_for(key, call, [&]() -> std::string {
              return TestTensors(p, call.device).loses_non_finite(algorithm) ? kLosesWarning : "";
            }).empty();
  } catch (const Refused& refusal) {
    if (first_time(key)) {
      TORCH_WARN("convscope: ", id, " runs unchecked for lost NaN and Inf: ", refusal.what());
    }
    return false;
  }
}

}  // namespace convscope
