#include "force/prepare_picks.h"

#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/Exception.h>

#include <set>

#include "algorithms/ahead.h"
#include "algorithms/factory.h"
#include "aten/device.h"
#include "force/forcing.h"
#include "record/listener.h"

namespace convscope {
namespace {

class KeptWarnings final : c10::WarningHandler {
 public:
  explicit KeptWarnings(std::vector<std::string>& messages) : messages_(messages) {}

 private:
  void process(const c10::Warning& warning) override {
    constexpr std::string_view kOurs = "convscope: ";
    messages_.push_back(warning.msg().substr(warning.msg().starts_with(kOurs) ? kOurs.size() : 0));
  }

  std::vector<std::string>& messages_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

at::Device device_at(int index) {
  return index < 0 ? at::Device(at::kCPU) : at::Device(at::kCUDA, index);
}

// The call that the job will make, as far as the plan cache tells calls apart.
Call expected_call(Problem problem, int device) {
  const Settings settings = Settings::current();
  if (problem.dtype != DType::Float32) problem.allow_tf32 = settings.allow_tf32;
  // Said to be cuDNN's, so that a native pick is run too, and its kernels are loaded.
  return {.problem = problem.under_tf32_override(),
          .backend = Backend::Cudnn,
          .device = device,
          .switches = settings.switches,
          .result_channels_last = problem.channels_last != 0};
}

Tensors zeros_for(const Call& call) {
  const Problem p = call.problem.lifted();
  const auto options = at::TensorOptions(scalar_type(p.dtype)).device(device_at(call.device));
  Tensors tensors;
  tensors[p.result()] = uninitialised({0}, options);
  for (Role role : p.operands()) tensors[role] = empty_for(p, role, options).zero_();
  if (p.has_bias()) tensors[kBias] = uninitialised(p.shape(kBias), options).zero_();
  return tensors;
}

// Throws Refused, or what a strict block throws.
void run_on_zeros(const Decision& decision, const CallContext& context, const Call& call) {
  Tensors tensors = zeros_for(call);
  for (Role role : call.problem.operands()) {
    if (call.problem.rank == 1) tensors[role] = tensors[role].squeeze(2);
  }
  const auto outcome = carry_out(decision, context, call, tensors, std::nullopt);
  if (outcome->chosen == Chosen::Fallback) throw Refused(outcome->reason);
}

// Nothing if the call is not this block's to decide.
std::optional<Decision> decision_on(const Pick& pick, const std::shared_ptr<const PickTable>& table,
                                    Rule& apply, const CallContext& context, const Call& call) {
  if (pick.layer && call.problem.input == pick.problem.input) {  // no layer is calling
    Decision decision;
    decision.rule = &apply;
    decision.chosen = Chosen::Pick;
    decision.selector = &pick.selector;
    decision.pick = &pick;
    decision.table = table;
    return decision;
  }
  Misses misses;
  const auto decision = decide(context, call, NearbyOffer::Pick, misses);
  return decision && decision->rule == &apply ? decision : std::nullopt;
}

}  // namespace

PreparedPicks prepare_picks(const std::shared_ptr<Rule>& rule, const RuleStack& open, int device) {
  if (device < -1 || (device >= 0 && device >= c10::cuda::device_count())) {
    throw std::invalid_argument("There is no GPU " + std::to_string(device) + ".");
  }
  const Apply& apply = std::get<Apply>(rule->action);
  const auto table = apply.table(newest_epoch);
  const DevicePicks* picks = table->on(device_name(device));
  if (!picks) {
    return {0,
            1,
            {c10::str("no picks were made for ", device_name(device), " with cuDNN ",
                      cudnnGetVersion(), ", so none was prepared.")}};
  }
  CallContext context;
  const bool is_open = open && std::ranges::count(*open, rule);
  context.rules = is_open ? open : std::make_shared<std::vector<std::shared_ptr<Rule>>>(1, rule);

  PreparedPicks result;
  std::vector<std::string> warnings;
  const KeptWarnings kept(warnings);
  const c10::DeviceGuard current(device_at(device));
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const UnobservedCall inside;
  for (const Pick& pick : picks->all) {
    auto sizes = pick.sizes;
    sizes.insert(sizes.begin(), pick.problem.input);
    for (const auto& size : sizes) {
      Call call = expected_call(pick.problem, device);
      call.problem.input = size;
      try {
        refusing_on_failure([&] {
          if (apply.nearby && pick.any_size && size == pick.problem.input) {
            Factory factory(call.problem, device, call.switches.veto(call.problem));
            factory.make(*pick.any_size)->run(zeros_for(call));
          }
          if (const auto decision = decision_on(pick, table, *rule, context, call)) {
            run_on_zeros(*decision, context, call);
            ++result.ready;
          }
        });
        std::ranges::move(warnings, std::back_inserter(result.messages));
      } catch (const Refused& refusal) {
        ++result.failed;
        result.messages.push_back(
            c10::str("the pick for ", call.problem.describe(), " is not ready: ", refusal.what()));
      }
      warnings.clear();
    }
  }
  current_place(device).synchronize();
  return result;
}

void compile_variants(const Rule& rule, int device) {
  const auto table = std::get<Apply>(rule.action).table(newest_epoch);
  const DevicePicks* picks = table->on(device_name(device));
  if (!picks || device < 0) return;
  const int architecture = device_architecture(device);
  std::set<DType> dtypes;
  for (const Pick& pick : picks->all) {
    if (dtypes.insert(pick.problem.dtype).second) compile_support(pick.problem.dtype, architecture);
    compile_ahead_for(pick.problem, pick.selector.pattern, architecture, {});
    if (pick.any_size) compile_ahead_for(pick.problem, pick.any_size->pattern, architecture, {});
  }
}

}  // namespace convscope
