#include "force/decision.h"

#include <c10/core/GradMode.h>
#include <fnmatch.h>

#include "aten/device.h"
#include "aten/versions.h"
#include "force/unfusing.h"

namespace convscope {
namespace {

void complain(const Rule& rule, const std::string& message) {
  TORCH_CHECK(rule.fallback, "convscope: ", message);
  if (rule.first_time_here(message)) TORCH_WARN("convscope: ", message);
}

// A block that was given a model keeps to it. Picks take only their layers' names from it.
bool keeps_to_model(const Rule& rule) {
  return !rule.scope.names.empty() && !std::holds_alternative<Apply>(rule.action);
}

bool layer_in_scope(Rule& rule, const CallContext& context, const Call& call) {
  const bool may_be_any = context.layer && !context.layer->why_unnamed.empty();
  if (rule.scope.patterns.empty()) {
    return !keeps_to_model(rule) || may_be_any || name_in(rule.scope.names, context.layer.get());
  }
  if (may_be_any) {
    const auto& sizes = rule.scope.pattern_elements;
    const bool possible =
        sizes.empty() || std::ranges::count(sizes, call.problem.elements(kWeight));
    if (possible && rule.scope.passes[static_cast<size_t>(call.problem.pass)]) {
      complain(rule, "the layer pattern '" + rule.scope.patterns.front() +
                         "' cannot be honoured for " + call.problem.describe() +
                         ". This compiled call has no layer name, because " +
                         context.layer->why_unnamed + ". Select by problem or pass.");
    }
    return false;
  }
  const std::string* name = name_in(rule.scope.names, context.layer.get());
  bool matched = false;
  for (size_t i = 0; name && i < rule.scope.patterns.size(); ++i) {
    if (matches_layer(rule.scope.patterns[i], *name)) rule.patterns_matched[i] = matched = true;
  }
  return matched;
}

bool in_scope(Rule& rule, const CallContext& context, const Call& call) {
  rule.met_convolution = true;
  if (!layer_in_scope(rule, context, call)) return false;
  if (!rule.scope.problems.empty()) {
    // The backward may run after the block has closed, so any pass counts as a sighting.
    for (Pass pass : {Pass::Forward, Pass::BackwardData, Pass::BackwardFilter}) {
      Problem sibling = scope_key(call.problem);
      sibling.pass = pass;
      if (rule.scope.problems.count(sibling)) rule.problem_matched = true;
    }
    if (!rule.scope.problems.count(scope_key(call.problem))) return false;
  }
  return rule.scope.passes[static_cast<size_t>(call.problem.pass)];
}

// Nothing if the apply block has decided.
std::optional<Miss> look_up(const Rule& rule, const CallContext& context, const Call& call,
                            NearbyOffer offer, Decision& decision) {
  const Apply& apply = std::get<Apply>(rule.action);
  decision.table = apply.table(context.epoch);
  const DevicePicks* picks = decision.table->on(device_name(call.device));
  if (!picks && apply.automatic) return Miss::Seen;
  if (!picks && call.device >= 0) {
    complain(rule, c10::str("no picks were made for ", device_name(call.device), " with cuDNN ",
                            cudnnGetVersion(), ", so none is applied. Tune again here."));
  }
  if (!picks) return Miss::OtherDevice;
  const std::string* layer = name_in(rule.scope.names, context.layer.get());
  if ((decision.pick = picks->find(call.problem, layer))) {
    decision.selector = &decision.pick->selector;
    decision.chosen = Chosen::Pick;
    return std::nullopt;
  }
  const NearbyPick* nearby = picks->nearby.named_for(call.problem, layer);
  const Miss otherwise = nearby || apply.automatic ? Miss::Seen : Miss::Unseen;
  if (offer == NearbyOffer::Nothing) return otherwise;
  decision.size_was_given = nearby;
  if (!nearby && apply.nearby) nearby = picks->nearby.nearest(call.problem, layer);
  if (nearby && apply.nearby && offer == NearbyOffer::AnySizeKernel) {
    const bool has_waited = has_kept_coming(call, context.epoch);
    decision.has_waited = has_waited && !decision.size_was_given;
    if (!has_waited && nearby->any_size) nearby = nearby->any_size;
  }
  if (!nearby || !nearby->selector) return otherwise;
  decision.nearby = nearby;
  decision.selector = &*nearby->selector;
  decision.chosen = Chosen::Nearby;
  return std::nullopt;
}

bool is_automatic(const Rule& rule) {
  const Apply* apply = std::get_if<Apply>(&rule.action);
  return apply && apply->automatic;
}

template <class Count>
void count_call(Rule& rule, Count count) {
  Apply* apply = std::get_if<Apply>(&rule.action);
  if (!apply || apply->automatic) return;
  Coverage& coverage = apply->coverage;
  std::unique_lock lock(state_mutex());
  count(coverage);
  if (coverage.calls != Coverage::kCallsToJudge || !coverage.is_low()) return;
  const int64_t served = coverage.picked + coverage.nearby;
  const auto commonest =
      std::ranges::max_element(coverage.unseen, {}, [](const auto& entry) { return entry.second; });
  const std::string example = commonest == coverage.unseen.end()
                                  ? ""
                                  : " There is none for " + commonest->first.describe() + ".";
  lock.unlock();
  if (!rule.first_time_here("few picks")) return;
  TORCH_WARN("convscope: only ", served, " of the first ", Coverage::kCallsToJudge,
             " calls had a pick.", example,
             " What differed is said when the block or the job ends.");
}

bool bans_native(const Ban* ban) {
  return std::ranges::any_of(ban->selectors, [](const auto& s) { return s.pattern.is_native(); });
}

// Apart from cuDNN, only the kernels that multiply matrices can use it. They have a flag of their
// own, which the problem does not hold.
bool may_use_tf32(const Call& call) {
  if (call.problem.dtype != DType::Float32 || call.device < 0) return false;
  return call.uses_cudnn() ? call.problem.allow_tf32 : !call.problem.is_depthwise();
}

// A ban on TF32 alone must not keep the autotuner from the calls that cannot use it.
bool overrules_pytorch(const Rule& rule, const Ban& ban, const Call& call) {
  if (bans_tf32(&ban) && call.device < 0 && call.problem.dtype == DType::Float32 &&
      cpu_may_cut_float32()) {
    complain(rule,
             "a ban on tf32 cannot be kept on the CPU. Set "
             "torch.backends.mkldnn.conv.fp32_precision to 'ieee'.");
  }
  return ban.max_workspace || std::ranges::any_of(ban.selectors, [&](auto& s) {
           return !s.is_tf32 || may_use_tf32(call);
         });
}

}  // namespace

bool bans_tf32(const Ban* ban) {
  return std::ranges::any_of(ban->selectors,
                             [](const auto& s) { return s.is_tf32 && s.pattern.routes.empty(); });
}

bool matches_layer(const std::string& pattern, const std::string& name) {
  for (size_t end = name.size(); end != std::string::npos;
       end = end ? name.rfind('.', end - 1) : std::string::npos) {
    const std::string part = name.substr(0, end);
    if (part == pattern || fnmatch(pattern.c_str(), part.c_str(), FNM_NOESCAPE) == 0) return true;
  }
  return false;
}

// Precedence, walking from the innermost block outwards, and coming to auto() last of all:
//
// 1. The first force, or apply with a pick for this call, decides. An apply that has no pick lets
//    the walk go on, so a force around it still covers what it lacks.
// 2. Bans add up. Those met before the deciding rule lie inside it, and overrule it. Those outside
//    it bind only what runs in its place. A nearby pick, which nobody chose for this size, yields
//    to them all.
// 3. If nothing names an algorithm, a ban or a missing pick takes the best that the bans leave of
//    PyTorch's heuristic order. That keeps the autotuner out of it, which knows of no bans.
// 4. But a call that PyTorch keeps from cuDNN stays with PyTorch, unless `native` is banned.
//    Under a ban on TF32 it runs the same kernel, with TF32 off.
// 5. A fused call stays fused too, unless there is a force, a ban, or a pick that is worth more.
std::optional<Decision> decide(const CallContext& context, const Call& call, NearbyOffer offer,
                               Misses& misses) {
  misses.clear();
  if (!context.rules || call.backend == Backend::Empty) return std::nullopt;
  Decision decision;
  Rule *innermost_ban = nullptr, *without_pick = nullptr;
  const auto consult = [&](Rule& rule) {
    if (!in_scope(rule, context, call)) return;
    if (const Ban* ban = std::get_if<Ban>(&rule.action)) {
      if (!innermost_ban && overrules_pytorch(rule, *ban, call)) innermost_ban = &rule;
      decision.bans.push_back(ban);
      return;
    }
    if (decision.rule) return;
    if (const Force* force = std::get_if<Force>(&rule.action)) {
      decision.selector = &force->selector;
      decision.chosen = Chosen::Forced;
    } else if (const auto miss = look_up(rule, context, call, offer, decision)) {
      misses.emplace_back(&rule, *miss);
      if (miss != Miss::OtherDevice && !without_pick) without_pick = &rule;
      return;
    }
    decision.rule = &rule;
    decision.inner_bans = decision.bans.size();
  };
  for (const bool automatic : {false, true}) {
    for (auto entry = context.rules->rbegin(); entry != context.rules->rend(); ++entry) {
      if (is_automatic(**entry) == automatic) consult(**entry);
    }
  }
  if (decision.nearby) decision.inner_bans = decision.bans.size();
  if (decision.rule && !is_automatic(*decision.rule)) misses.clear();
  if (call.is_fused() && !innermost_ban) {
    if (!decision.rule) return std::nullopt;
    const Pick* pick = decision.nearby ? &decision.nearby->source : decision.pick;
    if (pick && !is_worth_unfusing(*pick, call)) {
      misses.emplace_back(decision.rule, Miss::Fused);
      return std::nullopt;
    }
  }
  if (decision.rule) return decision;
  if (!call.uses_cudnn() && std::ranges::none_of(decision.bans, bans_native)) {
    if (!may_use_tf32(call) || std::ranges::none_of(decision.bans, bans_tf32)) return std::nullopt;
    static const Selector& native = *new Selector(Selector::parse(AlgorithmId::native().text()));
    decision.selector = &native;
    decision.rule = innermost_ban;
    decision.chosen = Chosen::Ban;
    decision.inner_bans = decision.bans.size();
    return decision;
  }
  if (!innermost_ban && !without_pick) return std::nullopt;
  static const Selector& heuristic = *new Selector;
  decision.selector = &heuristic;
  decision.rule = innermost_ban ? innermost_ban : without_pick;
  decision.chosen = innermost_ban ? Chosen::Ban : Chosen::Unseen;
  return decision;
}

std::string Decision::bans_text() const {
  std::string text;
  for (const Ban* ban : bans) {
    for (const Selector& banned : ban->selectors) text.append(" ").append(banned.text);
    text += " <" + std::to_string(ban->max_workspace.value_or(-1));
  }
  return text;
}

void count_miss(Rule& rule, Miss why, const CallContext& context, const Call& call) {
  const std::string device = why == Miss::OtherDevice ? device_name(call.device) : "";
  count_call(rule, [&](Coverage& coverage) {
    ++(why == Miss::OtherDevice ? coverage.elsewhere[device] : coverage.calls);
    coverage.heuristic += why == Miss::Seen;
    coverage.fused += why == Miss::Fused;
    auto& unseen = coverage.unseen;
    if (why == Miss::Unseen &&
        (unseen.size() < Coverage::kMostUnseen || unseen.contains(call.problem))) {
      ++unseen[call.problem];
    }
  });
  TORCH_CHECK(rule.fallback || why != Miss::Unseen, "convscope: there is no pick for ",
              describe_site(rule, context, call),
              ", and strict mode is on. Tune it, or turn strict mode off.");
}

void count_hit(Rule& rule, Chosen chosen) {
  count_call(rule, [&](Coverage& coverage) {
    ++coverage.calls;
    ++(chosen == Chosen::Pick     ? coverage.picked
       : chosen == Chosen::Nearby ? coverage.nearby
                                  : coverage.declined);
  });
}

bool needs_layer(const RuleStack& rules) {
  return rules && std::ranges::any_of(*rules, [](const auto& rule) {
           // A backward cannot look for its layer later, and its errors must name it.
           const bool may_fail_in_backward = !rule->fallback &&
                                             (rule->scope.passes[1] || rule->scope.passes[2]) &&
                                             c10::GradMode::is_enabled();
           const Apply* apply = std::get_if<Apply>(&rule->action);
           return !rule->scope.patterns.empty() || keeps_to_model(*rule) ||
                  (apply && apply->table(newest_epoch)->names_layers) || may_fail_in_backward;
         });
}

std::string describe_site(const Rule& rule, const CallContext& context, const Call& call) {
  const LayerPtr layer = context.layer || in_backward() ? context.layer : find_layer();
  const std::string* name = name_in(rule.scope.names, layer.get());
  if (!name) name = name_in({}, layer.get());
  const std::string problem = call.problem.describe();
  return name && !name->empty() ? "layer '" + *name + "' (" + problem + ")" : problem;
}

}  // namespace convscope
