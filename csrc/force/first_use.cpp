#include "force/first_use.h"

#include "algorithms/test_tensors.h"
#include "aten/device.h"
#include "aten/versions.h"
#include "core/errors.h"
#include "core/operation.h"
#include "force/recent.h"

namespace convscope {
namespace {

constexpr const char* kLosesWarning = "turns some NaN or Inf into finite numbers";

// What is the matter with an algorithm; empty if nothing. Guarded by state_mutex().
Recent<std::string>& findings() {
  static auto& known = *new Recent<std::string>;
  return known;
}

size_t finding_key(const std::string& subject, const Call& call) {
  return hash_on_device(std::hash<std::string>()(subject), call.device);
}

// Throws Refused if it is not known and cannot be found out.
std::string finding_for(const std::string& subject, const Call& call,
                        c10::function_ref<std::string()> find) {
  const size_t key = finding_key(subject, call);
  {
    const std::lock_guard lock(state_mutex());
    if (const std::string* found = findings().find(key)) return *found;
  }
  if (is_capturing(call.device)) throw Refused("a CUDA graph is being captured");
  std::string finding;
  refusing_on_failure([&] { finding = find(); });
  const std::lock_guard lock(state_mutex());
  return findings()[key] = finding;
}

std::string nearby_subject(const Decision& decision, const Call& call) {
  std::string subject = decision.selector->text + decision.bans_text();
  subject += {decision.has_waited && !decision.selector->exact, call.switches.cudnn_enabled};
  return subject.append(call.problem.bytes());
}

std::string fault_in(const Tensors& tensors, const Algorithm& algorithm, const Call& call) {
  Subject subject{call.problem.lifted(), {}, {}};
  subject.transforms = algorithm.notes & (kFft | kWinograd);
  subject.problem.allow_tf32 =
      call.device < 0 ? cpu_may_cut_float32() : call.problem.allow_tf32 || !algorithm.id.is_cudnn();
  for (Role role : kRoles) {
    subject.data[role] = const_cast<void*>(tensors[role].const_data_ptr());
    subject.layout.strides[role] = tensors[role].strides().vec();
  }
  if (call.problem.has_bias() && call.problem.pass == Pass::Forward) {
    subject.bias = tensors[kBias].const_data_ptr();
    subject.bias_stride = tensors[kBias].stride(0);
  }
  const Finding finding = [&] {
    const Place place = current_place(call.device);
    const LiveCheck check(subject, LiveCheck::Depth::Full, 0, place);
    place.synchronize();
    return check.conclude();
  }();
  if (finding.kind == Finding::Kind::Wrong && !finding.detail.empty()) return finding.detail;
  if (finding.kind == Finding::Kind::Ok && !finding.vacuous) return "";
  // Zeros, NaN and overflows prove nothing for the calls to come.
  return TestTensors(call.problem, call.device).check(algorithm).fault;
}

}  // namespace

void check_forced(const Algorithm& algorithm, const Decision& decision, const CallContext& context,
                  const Call& call) {
  const std::string subject = std::string(call.problem.bytes()) + algorithm.id.text();
  if (!decision.rule->first_time_here(subject)) return;
  std::string finding;
  try {
    finding = finding_for(subject, call, [&]() -> std::string {
      const auto verdict = TestTensors(call.problem, call.device).check(algorithm);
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

bool nearby_was_checked(const Decision& decision, const Call& call) {
  if (decision.nearby->was_checked && *decision.nearby->was_checked) return true;
  const size_t key = finding_key(nearby_subject(decision, call), call);
  const std::lock_guard lock(state_mutex());
  return findings().find(key);
}

// Only what cuDNN's lists leave out is in doubt. But fetching them costs more than this does.
void check_nearby(const Algorithm& algorithm, const Decision& decision, const Call& call,
                  Tensors operands, const at::Tensor& result) {
  const auto& was_checked = decision.nearby->was_checked;
  if (was_checked && *was_checked) return;
  operands[call.problem.result()] = result;
  const std::string fault = finding_for(nearby_subject(decision, call), call,
                                        [&] { return fault_in(operands, algorithm, call); });
  if (fault.empty()) {
    if (was_checked) *was_checked = true;
    return;
  }
  if (!decision.size_was_given && decision.rule->first_time_here("wrong " + algorithm.id.text())) {
    TORCH_WARN("convscope: ", algorithm.id.text(), " is not used for ", call.problem.describe(),
               ", where it gave a wrong result: ", fault, ". The job did not get that result.");
  }
  throw Refused("it gave a wrong result: " + fault);
}

bool loses_non_finite(const Algorithm& algorithm, const Call& call) {
  const Problem& p = call.problem;
  const std::string id = algorithm.id.text();
  const std::string subject = id + ' ' + name_of(p.dtype) + static_cast<char>(p.channels_last) +
                              static_cast<char>(operation_of(p));
  try {
    return !finding_for(subject, call, [&]() -> std::string {
              return TestTensors(p, call.device).loses_non_finite(algorithm) ? kLosesWarning : "";
            }).empty();
  } catch (const Refused& refusal) {
    if (first_time(subject)) {
      TORCH_WARN("convscope: ", id, " runs unchecked for lost NaN and Inf: ", refusal.what());
    }
    return false;
  }
}

}  // namespace convscope
