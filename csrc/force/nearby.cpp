#include "force/nearby.h"

#include "algorithms/test_tensors.h"
#include "aten/device.h"
#include "aten/versions.h"
#include "core/errors.h"
#include "force/recent.h"

namespace convscope {
namespace {

// Compiling takes about half a second, and a pick seldom saves over two milliseconds a call.
constexpr int64_t kCallsWorthPreparing = 256;
// These are never forgotten, which could change an algorithm within a step. Later ones go without.
constexpr size_t kMostSizesPrepared = 65'536;

// What was wrong with a borrowed pick at a size; empty if nothing. It outlasts the plan and serves
// every thread, so that none comes to another verdict. Guarded by state_mutex().
Recent<std::string>& borrowed_faults() {
  static auto& faults = *new Recent<std::string>;
  return faults;
}

size_t fault_key(const Decision& decision, const Call& call) {
  std::string request = decision.selector->text + decision.bans_text();
  request += {decision.has_waited && !decision.selector->exact, call.switches.cudnn_enabled};
  return hash_on_device(std::hash<std::string>()(request.append(call.problem.bytes())),
                        call.device);
}

std::optional<std::string> known_fault(const Decision& decision, const Call& call) {
  const Lender& lender = *decision.lender;
  if (lender.was_checked && *lender.was_checked) return "";
  const size_t key = fault_key(decision, call);
  const std::lock_guard lock(state_mutex());
  const std::string* fault = borrowed_faults().find(key);
  return fault ? std::optional(*fault) : std::nullopt;
}

bool compiles_anew(const Lender& lender, const Call& call, const AlgorithmId& id, Notes notes) {
  if (call.device < 0 || !(notes & kRuntimeCompiled)) return false;
  // Our own kernels take the batch size as an argument.
  return id.ends_in_cudnn() ||
         !std::equal(lender.input.begin() + 1, lender.input.end(), call.problem.input.begin() + 1);
}

Finding live_check_of(const Algorithm& algorithm, const Call& call, const Tensors& tensors) {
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
  const Place place = current_place(call.device);
  const LiveCheck live_check(subject, LiveCheck::Depth::Full, 0, place);
  place.synchronize();
  return live_check.conclude();
}

}  // namespace

bool has_kept_coming(const Call& call, Epoch epoch) {
  if (call.problem.deterministic) return false;
  static auto& calls = *new Recent<int64_t>;
  static auto& prepared_from = *new std::unordered_map<size_t, Epoch>;
  const size_t key = hash_on_device(ProblemHash()(call.problem), call.device);
  const std::lock_guard lock(state_mutex());
  if (const auto found = prepared_from.find(key); found != prepared_from.end()) {
    return epoch >= found->second;
  }
  if (++calls[key] >= kCallsWorthPreparing && prepared_from.size() < kMostSizesPrepared) {
    prepared_from[key] = begin_epoch();
  }
  return false;
}

void screen_borrowed(const Decision& decision, const Call& call, const AlgorithmId& id,
                     Notes notes) {
  const Lender& lender = *decision.lender;
  if ((notes & kSpreadsNonFinite) && !lender.may_spread_nan) {
    throw Refused("it would spread a NaN at this size");
  }
  if (!decision.size_was_given && !decision.has_waited && compiles_anew(lender, call, id, notes)) {
    throw Refused("it is compiled for each size, which few calls do not repay");
  }
  if (is_capturing(call.device) && !known_fault(decision, call)) {
    throw Refused("it cannot be checked while a CUDA graph is captured", Refused::Cause::Fault);
  }
}

// Only what cuDNN's lists leave out is in doubt. But fetching them costs more than this does.
void check_borrowed(const Algorithm& algorithm, const Decision& decision, const Call& call,
                    Tensors operands, const at::Tensor& result) {
  const auto known = known_fault(decision, call);
  std::string fault = known.value_or("");
  if (!known) {
    operands[call.problem.result()] = result;
    const Finding finding = live_check_of(algorithm, call, operands);
    if (finding.kind == Finding::Kind::Wrong) fault = finding.detail;
    // Zeros, NaN and overflows prove nothing for the calls to come.
    if (fault.empty() && (finding.vacuous || finding.kind != Finding::Kind::Ok)) {
      fault = TestTensors(call.problem, call.device).check(algorithm).fault;
    }
    const size_t key = fault_key(decision, call);
    const std::lock_guard lock(state_mutex());
    borrowed_faults()[key] = fault;
  }
  if (fault.empty()) {
    if (const auto& was_checked = decision.lender->was_checked) *was_checked = true;
    return;
  }
  if (!decision.size_was_given && decision.rule->first_time_here("wrong " + algorithm.id.text())) {
    TORCH_WARN("convscope: ", algorithm.id.text(), " is not borrowed for ", call.problem.describe(),
               ", where it gave a wrong result: ", fault, ". The job did not get that result.");
  }
  throw Refused("it gave a wrong result: " + fault);
}

}  // namespace convscope
