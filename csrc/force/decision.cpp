#include "force/decision.h"

#include <c10/core/GradMode.h>
#include <fnmatch.h>

#include "algorithms/native.h"
#include "aten/device.h"
#include "core/catalog.h"
#include "seam/blocks.h"

namespace convscope {
namespace {

void complain(const Rule& rule, const std::string& message) {
  TORCH_CHECK(rule.fallback, "convscope: ", message);
  if (first_time(rule, message)) TORCH_WARN("convscope: ", message);
}

bool layer_in_scope(Rule& rule, const Origin& origin, const Call& call) {
  if (rule.patterns.empty()) {
    // A block that was given a model keeps to it, as far as can be told.
    return rule.kind == Rule::Kind::Apply || rule.names.empty() ||
           (origin.layer && origin.layer->compiled) || name_in(rule.names, origin.layer.get());
  }
  if (origin.layer && origin.layer->compiled) {
    const auto& sizes = rule.pattern_elements;
    const bool possible =
        sizes.empty() || std::ranges::count(sizes, call.problem.elements(kWeight));
    if (possible && rule.passes[static_cast<size_t>(call.problem.pass)]) {
      complain(rule, "the layer pattern '" + rule.patterns.front() + "' cannot be honoured for " +
                         call.problem.describe() +
                         ", because compiled code has no layer names. Select by problem or pass.");
    }
    return false;
  }
  const std::string* name = name_in(rule.names, origin.layer.get());
  bool matched = false;
  for (size_t i = 0; name && i < rule.patterns.size(); ++i) {
    if (matches_layer(rule.patterns[i], *name)) rule.patterns_matched[i] = matched = true;
  }
  return matched;
}

bool in_scope(Rule& rule, const Origin& origin, const Call& call) {
  rule.met_convolution = true;
  if (!layer_in_scope(rule, origin, call)) return false;
  if (!rule.problems.empty()) {
    // The backward may run after the block has closed, so any pass counts as a sighting.
    for (Pass pass : {Pass::Forward, Pass::BackwardData, Pass::BackwardFilter}) {
      Problem sibling = scope_key(call.problem);
      sibling.pass = pass;
      if (rule.problems.count(sibling)) rule.problem_matched = true;
    }
    if (!rule.problems.count(scope_key(call.problem))) return false;
  }
  return rule.passes[static_cast<size_t>(call.problem.pass)];
}

const PickTable* picks_for_device(const Rule& rule, const Call& call) {
  const std::string name = device_name(call.device);
  if (const auto found = rule.picks.find(name); found != rule.picks.end()) return &found->second;
  if (call.device >= 0) {
    complain(rule, "no picks were made for " + name + " with cuDNN " +
                       std::to_string(cudnnGetVersion()) +
                       ", so none is applied. Tune again here.");
  }
  return nullptr;
}

const std::string* look_up(const Rule& rule, const PickTable& table, const Origin& origin,
                           const Call& call) {
  const auto found = table.find(pick_key(call.problem));
  if (found == table.end()) return nullptr;
  const Pick& pick = found->second;
  if (const std::string* name = name_in(rule.names, origin.layer.get())) {
    if (const auto own = pick.by_layer.find(*name); own != pick.by_layer.end()) return &own->second;
  }
  return pick.algorithm.empty() ? nullptr : &pick.algorithm;
}

void note_unseen(Rule& rule, const Origin& origin, const Call& call) {
  {
    const std::lock_guard lock(state_mutex());
    ++rule.unseen[call.problem];
  }
  TORCH_CHECK(rule.fallback, "convscope: there is no pick for ", describe_site(rule, origin, call),
              ", and strict mode is on. Tune it, or turn strict mode off.");
}

bool bans_native(const std::vector<const Rule*>& bans) {
  return std::ranges::any_of(
      bans, [](const Rule* ban) { return std::ranges::count(ban->selectors, kNative) > 0; });
}

}  // namespace

bool matches_layer(const std::string& pattern, const std::string& name) {
  for (size_t end = name.size(); end != std::string::npos;
       end = end ? name.rfind('.', end - 1) : std::string::npos) {
    const std::string part = name.substr(0, end);
    if (part == pattern || fnmatch(pattern.c_str(), part.c_str(), FNM_NOESCAPE) == 0) return true;
  }
  return false;
}

std::optional<Decision> decide(const Origin& origin, const Call& call) {
  if (!origin.rules || call.backend == Backend::Empty) return std::nullopt;
  Decision decision;
  std::vector<Rule*> unseen_by;
  for (auto entry = origin.rules->rbegin(); entry != origin.rules->rend(); ++entry) {
    Rule& rule = **entry;
    if (!in_scope(rule, origin, call)) continue;
    if (rule.kind == Rule::Kind::Ban) {
      decision.bans.push_back(&rule);
      continue;
    }
    if (decision.rule) continue;
    const std::string* selector = nullptr;
    if (rule.kind == Rule::Kind::Force) {
      selector = &rule.selectors.front();
    } else if (const PickTable* table = picks_for_device(rule, call)) {
      selector = look_up(rule, *table, origin, call);
      if (!selector) unseen_by.push_back(&rule);
    }
    if (!selector) continue;
    decision.rule = &rule;
    decision.chosen = rule.kind == Rule::Kind::Force ? "forced" : "pick";
    decision.selector = *selector;
    decision.inner_bans = decision.bans.size();
  }
  if (decision.rule) return decision;

  for (Rule* rule : unseen_by) note_unseen(*rule, origin, call);
  if (!call.uses_cudnn() && !bans_native(decision.bans)) return std::nullopt;
  if (decision.bans.empty() && unseen_by.empty()) return std::nullopt;
  decision.rule = decision.bans.empty() ? unseen_by.front() : decision.bans.front();
  decision.chosen = decision.bans.empty() ? "unseen" : "ban";
  return decision;
}

bool needs_layer(const RuleStack& rules) {
  return rules && std::ranges::any_of(*rules, [](const auto& rule) {
           // A backward cannot look for its layer later, and its errors must name it.
           const bool may_fail_in_backward = !rule->fallback &&
                                             (rule->passes[1] || rule->passes[2]) &&
                                             c10::GradMode::is_enabled();
           const bool keeps_to_model = rule->kind != Rule::Kind::Apply && !rule->names.empty();
           return !rule->patterns.empty() || keeps_to_model || rule->picks_name_layers ||
                  may_fail_in_backward;
         });
}

std::string describe_site(const Rule& rule, const Origin& origin, const Call& call) {
  const LayerPtr layer = origin.layer || in_backward() ? origin.layer : find_layer();
  const std::string* name = name_in(rule.names, layer.get());
  if (!name) name = name_in({}, layer.get());
  const std::string problem = call.problem.describe();
  return name && !name->empty() ? "layer '" + *name + "' (" + problem + ")" : problem;
}

}  // namespace convscope
