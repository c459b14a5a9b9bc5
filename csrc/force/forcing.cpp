#include "force/forcing.h"

#include <c10/core/DeviceGuard.h>

#include "algorithms/native.h"
#include "aten/device.h"
#include "aten/label.h"
#include "core/errors.h"
#include "force/first_use.h"
#include "force/preparing.h"

namespace convscope {
namespace {

using OutcomePtr = std::shared_ptr<const Outcome>;

std::shared_ptr<Outcome> left_to_pytorch(Chosen chosen, std::string algorithm, std::string reason) {
  auto outcome = std::make_shared<Outcome>();
  outcome->chosen = chosen;
  outcome->algorithm = std::move(algorithm);
  outcome->reason = std::move(reason);
  return outcome;
}

// Then PyTorch's own call is the better way, since some of its kernels include the bias. But not
// for a tensor that passes for contiguous with odd strides, which they can misread.
bool pytorch_is_about_to_comply(const Decision& decision, const Call& call,
                                const Tensors& tensors) {
  const auto misleads = [&](const at::Tensor& t) {
    return call.device >= 0 && t.defined() && t.dim() == 5 && t.is_contiguous() &&
           t.strides() != at::IntArrayRef(packed_strides(t.sizes().vec(), false));
  };
  return decision.selector->pattern.is_native() && !call.uses_cudnn() && decision.inner_bans == 0 &&
         std::ranges::none_of(tensors, misleads);
}

// Returns the outcome of falling back, or throws if that is not allowed.
OutcomePtr give_up(const Decision& decision, const CallContext& context, const Call& call,
                   const Refused& refusal) {
  if (decision.nearby) {
    const std::string reason =
        decision.selector->text + " was not used at this size: " + refusal.what();
    if (decision.size_was_given && decision.rule->first_time_here(decision.selector->text)) {
      TORCH_WARN("convscope: for ", describe_site(*decision.rule, context, call), ", ", reason,
                 ". Where that happens the heuristic's pick runs. --effort high tunes every size.");
    }
    return left_to_pytorch(Chosen::Unknown, "", reason);
  }
  const bool named = !decision.selector->is_heuristic();
  const std::string what = named ? decision.selector->text : "no algorithm";
  const auto message = [&] {
    return "convscope: " + what + (named ? " cannot run " : " can run ") +
           describe_site(*decision.rule, context, call) + ": " + refusal.what() + ".";
  };
  // An id means nothing for the problems that a double backward makes up.
  if (!decision.rule->fallback && !context.second_order) {
    // Jobs catch this kind, to try a smaller batch.
    TORCH_CHECK_WITH(OutOfMemoryError, refusal.cause != Refused::Cause::OutOfMemory, message());
    TORCH_CHECK(false, message(), " These would work: ", alternatives(call),
                ". Or allow falling back to PyTorch's own pick.");
  }
  const std::string reason = what + ": " + refusal.what();
  if (decision.rule->first_time_here(std::string(call.problem.bytes()) + reason)) {
    TORCH_WARN(message(), " PyTorch's own pick runs instead.");
  }
  return left_to_pytorch(Chosen::Fallback, "", reason);
}

// Runs the cached plan, or finds one. `check_first` follows a plan's first run. Throws Refused.
CachedPlan run_plan(const Decision& decision, const Call& call, Epoch epoch,
                    c10::function_ref<void(const Algorithm&)> run,
                    c10::function_ref<void(const Algorithm&)> check_first) {
  const std::string key = request_key(decision, call);
  std::optional<CachedPlan> cached = find_plan(call, key, decision.rule->serial);
  if (cached && !cached->algorithm) throw Refused(cached->outcome->reason);
  // A block that may not fall back has raised, and its caller may well try again at once.
  const bool falls_back = decision.rule->fallback || decision.nearby;
  if (falls_back && (!cached || epoch < cached->since)) {
    if (const auto reason = setback_in(key, epoch)) throw Refused(*reason);
  }
  if (cached) {
    run(*cached->algorithm);
    return *std::move(cached);
  }
  CachedPlan plan;
  try {
    refusing_on_failure([&] {
      plan = prepare(decision, call, [&](const Algorithm& algorithm) {
        run(algorithm);
        check_first(algorithm);
      });
    });
  } catch (const Refused& refusal) {
    if (refusal.is_lasting()) {
      store_plan(call, key, {nullptr, left_to_pytorch(Chosen::Fallback, "", refusal.what())});
    } else if (falls_back) {
      note_setback(key, epoch, refusal.what());
    }
    throw;
  }
  plan.since = epoch;
  store_plan(call, key, plan);
  return plan;
}

}  // namespace

OutcomePtr carry_out(const Decision& decision, const CallContext& context, const Call& call,
                     Tensors& tensors, const std::optional<std::string>& label) {
  const Problem& problem = call.problem;
  const c10::DeviceGuard device(tensors[kInput].device());
  // A backward may run under autocast, which must not recast the operations inside a route.
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  if (decision.pick && decision.pick->problem.alignment != problem.alignment) {
    // What was tuned and checked is the plan for the pick's own alignment, so that is what runs.
    Call as_picked = call;
    as_picked.problem.alignment = decision.pick->problem.alignment;
    for (Role role : problem.operands()) {
      if (problem.alignment[role] < as_picked.problem.alignment[role]) {
        tensors[role] = tensors[role].clone();
      }
    }
    return carry_out(decision, context, as_picked, tensors, label);
  }
  const bool complies = pytorch_is_about_to_comply(decision, call, tensors);
  tensors[problem.result()] = at::Tensor();
  if (complies) {
    if (decision.wants_check()) check_forced(*make_native(problem), decision, context, call);
    const auto outcome = left_to_pytorch(decision.chosen, decision.selector->text, "");
    if (decision.nearby) outcome->borrowed_from = decision.nearby->source.problem.shape(kInput);
    return outcome;
  }

  for (Role role : problem.operands()) {
    if (problem.rank == 1) tensors[role] = tensors[role].unsqueeze(2);
  }
  at::Tensor result;
  CachedPlan plan;
  const auto run = [&](const Algorithm& algorithm) {
    std::optional<ProfilerLabel> range;
    if (label) range.emplace(*label, problem, algorithm.id.text());
    refusing_on_failure([&] { result = algorithm.run(tensors); });
  };
  const auto check_first = [&](const Algorithm& algorithm) {
    if (decision.nearby) check_nearby(algorithm, decision, call, tensors, result);
  };
  try {
    plan = run_plan(decision, call, context.epoch, run, check_first);
  } catch (const Refused& refusal) {
    return give_up(decision, context, call, refusal);
  }
  if (decision.wants_check() && plan.last_rule != decision.rule->serial) {
    check_forced(*plan.algorithm, decision, context, call);
  }

  if ((plan.algorithm->notes & kRuntimeCompiled) && is_capturing(call.device)) {
    keep_for_ever(plan.algorithm);
  }
  if (call.result_channels_last && !problem.channels_last) result = packed(result, true);
  tensors[problem.result()] = problem.rank == 1 ? result.squeeze(2) : std::move(result);
  return std::move(plan.outcome);
}

}  // namespace convscope
