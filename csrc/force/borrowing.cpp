#include "force/borrowing.h"

#include "algorithms/rig.h"
#include "aten/device.h"
#include "aten/versions.h"
#include "core/errors.h"

namespace convscope {
namespace {

// Compiling takes about half a second, and a pick seldom saves over two milliseconds a call.
constexpr int64_t kCallsWorthPreparing = 256;
constexpr size_t kMostSizesCounted = 4096;

bool compiles_anew(const Lender& lender, const Call& call, const AlgorithmId& id, Notes notes) {
  if (call.device < 0 || !(notes & kRuntimeCompiled)) return false;
  // Our own kernels take the batch size as an argument.
  return id.ends_in_cudnn() ||
         !std::equal(lender.input.begin() + 1, lender.input.end(), call.problem.input.begin() + 1);
}

Finding audit_of(const Algorithm& algorithm, const Call& call, const Tensors& tensors) {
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
  const Audit audit(subject, Audit::Depth::Full, 0, place);
  place.synchronize();
  return audit.conclude();
}

}  // namespace

bool is_new_size(const Call& call) {
  if (call.problem.deterministic) return true;
  thread_local std::unordered_map<Problem, int64_t, ProblemHash> calls;
  if (calls.size() > kMostSizesCounted) {
    // Halving keeps the sizes that keep coming back, and at last drops the rest.
    while (calls.size() > kMostSizesCounted / 2) {
      for (auto& entry : calls) entry.second /= 2;
      std::erase_if(calls, [](const auto& entry) { return entry.second == 0; });
    }
  }
  int64_t& count = calls[call.problem];
  if (count >= kCallsWorthPreparing) count = std::min(2 * count, INT64_MAX / 2);
  return ++count <= kCallsWorthPreparing;
}

void screen_borrowed(const Decision& decision, const Call& call, int64_t calls,
                     const AlgorithmId& id, Notes notes) {
  const Lender& lender = *decision.lender;
  if ((notes & kSpreadsNonFinite) && !lender.may_spread_nan) {
    throw Refused("it would spread a NaN at this size");
  }
  if (!decision.size_was_given && compiles_anew(lender, call, id, notes)) {
    constexpr const char* reason = "it is compiled for each size, which few calls do not repay";
    if (call.problem.deterministic) throw Refused(reason);  // or the bits would change mid-run
    if (!decision.has_waited && calls < kCallsWorthPreparing)
      throw Refused(reason, Refused::Cause::Fault);
  }
  if (is_capturing(call.device)) {
    throw Refused("it cannot be checked while a CUDA graph is captured", Refused::Cause::Fault);
  }
}

// Only what cuDNN's lists leave out is in doubt. But fetching them costs more than this does.
void check_borrowed(const Algorithm& algorithm, const Decision& decision, const Call& call,
                    Tensors operands, const at::Tensor& result) {
  const auto& was_checked = decision.lender->was_checked;
  if (was_checked && *was_checked) return;
  operands[call.problem.result()] = result;
  const Finding finding = audit_of(algorithm, call, operands);
  std::string fault = finding.kind == Finding::Kind::Wrong ? finding.detail : "";
  // Zeros, NaN and overflows prove nothing for the calls to come.
  if (fault.empty() && (finding.vacuous || finding.kind != Finding::Kind::Ok)) {
    fault = Rig(call.problem, call.device).check(algorithm).fault;
  }
  if (fault.empty()) {
    if (was_checked) *was_checked = true;
    return;
  }
  if (!decision.size_was_given && decision.rule->first_time_here("wrong " + algorithm.id.text())) {
    TORCH_WARN("convscope: ", algorithm.id.text(), " is not borrowed for ", call.problem.describe(),
               ", where it gave a wrong result: ", fault, ". The job did not get that result.");
  }
  throw Refused("it gave a wrong result: " + fault);
}

}  // namespace convscope
