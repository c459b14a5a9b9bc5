#include "force/preparing.h"

#include <span>

#include "algorithms/ahead.h"
#include "algorithms/factory.h"
#include "aten/device.h"
#include "force/first_use.h"
#include "gpu/compiler.h"
#include "gpu/kernel_file.h"

namespace convscope {
namespace {

constexpr size_t kSuggestions = 4;

// A ban on TF32 also turns its flag off, which routes, legacy algorithms and cuBLAS go by.
bool turns_tf32_off(const Call& call, std::span<const Ban* const> bans) {
  return call.problem.dtype == DType::Float32 && call.problem.allow_tf32 &&
         std::ranges::any_of(bans, bans_tf32);
}

Factory factory_for(const Call& call, std::span<const Ban* const> bans = {}) {
  Problem problem = call.problem;
  if (turns_tf32_off(call, bans)) problem.allow_tf32 = false;
  return Factory(problem, call.device, call.switches.veto(problem));
}

class Preparation {
 public:
  Preparation(const Decision& decision, const Call& call,
              c10::function_ref<void(const Algorithm&)> run)
      : decision_(decision), call_(call), run_(run) {}

  CachedPlan prepare() {
    const std::span<const Ban* const> bans = decision_.bans;
    if (decision_.selector->is_heuristic()) return take(Selector(), bans, decision_.chosen);
    try {
      return take(*decision_.selector, bans.first(decision_.inner_bans), decision_.chosen);
    } catch (const Refused&) {
      // What needs TF32 is refused for want of the flag, before it can meet the ban.
      met_ban_ |= turns_tf32_off(call_, bans.first(decision_.inner_bans));
      if (!met_ban_ || decision_.nearby) throw;
    }
    return take(Selector(), bans, Chosen::Ban);
  }

 private:
  const char* nothing_else() const { return decision_.nearby ? "" : ", and nothing else is left"; }

  void screen(const AlgorithmId& id, Notes notes, std::span<const Ban* const> bans) {
    // A pick was made for the job in general. Only a force speaks for this very call.
    if (decision_.pick || decision_.nearby) {
      if (const auto reason = outside_chosen_api(id); !reason.empty()) throw Refused(reason);
    }
    for (const Ban* ban : bans) {
      const auto is_banned = [&](auto& s) {
        return s.concerns(call_.problem) && s.selects(id, notes);
      };
      if (std::ranges::any_of(ban->selectors, is_banned)) {
        met_ban_ = true;
        throw Refused(id.text() + " is banned" + nothing_else());
      }
    }
    if (decision_.nearby) screen_nearby(decision_.nearby->source, id, notes);
  }

  void screen_nearby(const Pick& source, const AlgorithmId& id, Notes notes) const {
    if ((notes & kSpreadsNonFinite) && !source.may_spread_nan) {
      throw Refused("it would spread a NaN at this size");
    }
    // Our own kernels take the batch size as an argument.
    const auto &timed = source.problem.input, &here = call_.problem.input;
    const bool compiles_anew =
        call_.device >= 0 && (notes & kRuntimeCompiled) &&
        (id.ends_in_cudnn() || !std::equal(timed.begin() + 1, timed.end(), here.begin() + 1));
    if (compiles_anew && !decision_.size_was_given && !decision_.has_waited) {
      throw Refused("it is compiled for each size, which few calls do not repay");
    }
    if (is_capturing(call_.device) && !nearby_was_checked(decision_, call_)) {
      throw Refused("it cannot be checked while a CUDA graph is captured", Refused::Cause::Fault);
    }
  }

  void keep_to_caps(const Algorithm& algorithm, std::span<const Ban* const> bans) {
    if (decision_.nearby && algorithm.cudnn_workspace_bytes() >
                                decision_.nearby->source.max_workspace.value_or(INT64_MAX)) {
      throw Refused("it needs more workspace than its tune allowed");
    }
    for (const Ban* ban : bans) {
      if (algorithm.cudnn_workspace_bytes() <= ban->max_workspace.value_or(INT64_MAX)) continue;
      met_ban_ = true;
      throw Refused("nothing fits in " + std::to_string(*ban->max_workspace) +
                    " bytes of workspace");
    }
  }

  // Whether the engine is our own choice: not what PyTorch would take, nor what the user asked for
  // by name or by family.
  bool is_our_choice(const Selector& selector) const {
    if (decision_.nearby) return true;
    if (selector.is_heuristic()) return met_ban_ || !call_.uses_cudnn();
    return !selector.names_its_end() && !selector.family &&
           (decision_.chosen != Chosen::Forced || decision_.wants_check());
  }

  void run(const Algorithm& algorithm) const {
    try {
      run_(algorithm);
    } catch (const Refused& refusal) {
      // As in PyTorch, the next algorithm may need less. But none needs less than nothing.
      TORCH_CHECK_WITH(
          OutOfMemoryError,
          refusal.cause != Refused::Cause::OutOfMemory || algorithm.cudnn_workspace_bytes() > 0,
          refusal.what());
      throw;
    }
  }

  CachedPlan take(const Selector& selector, std::span<const Ban* const> bans, Chosen chosen) {
    std::shared_ptr<const Algorithm> taken;
    factory_for(call_, bans)
        .offer(
            selector,
            [&](std::unique_ptr<Algorithm> algorithm) {
              keep_to_caps(*algorithm, bans);
              if (algorithm->id.ends_in_cudnn() && is_our_choice(selector) &&
                  loses_non_finite(*algorithm, call_)) {
                throw Refused(algorithm->id.text() + " loses NaN or Inf" + nothing_else());
              }
              run(*algorithm);
              taken = std::move(algorithm);
            },
            [&](const AlgorithmId& id, Notes notes) { screen(id, notes, bans); });
    Outcome outcome = Outcome::of(taken->id, taken->notes, taken->workspace_bytes);
    outcome.chosen = chosen;
    if (decision_.nearby) outcome.borrowed_from = decision_.nearby->source.problem.shape(kInput);
    outcome.plan = next_serial();
    return {taken, std::make_shared<Outcome>(std::move(outcome))};
  }

  const Decision& decision_;
  const Call& call_;
  c10::function_ref<void(const Algorithm&)> run_;
  bool met_ban_ = false;
};

}  // namespace

std::string request_key(const Decision& decision, const Call& call) {
  std::string key(call.problem.bytes());
  key += {static_cast<char>(call.device),
          call.switches.cudnn_enabled,
          static_cast<char>(call.switches.depthwise_kernel),
          static_cast<char>(decision.chosen),
          static_cast<char>(decision.inner_bans),
          decision.wants_check(),
          decision.selector->exact};
  key += decision.selector->text;
  if (decision.nearby) {
    const Pick& source = decision.nearby->source;
    key.append(reinterpret_cast<const char*>(&source.problem.input), sizeof source.problem.input);
    key += {source.may_spread_nan, decision.size_was_given, decision.has_waited};
    key += std::to_string(source.max_workspace.value_or(-1));
  }
  return key + decision.bans_text();
}

CachedPlan prepare(const Decision& decision, const Call& call,
                   c10::function_ref<void(const Algorithm&)> run) {
  if (call.device >= 0) {
    const Policy policy(call.problem, 0);
    for (const std::string& doubt : policy.doubts()) {
      if (first_time(doubt)) TORCH_WARN("convscope: ", doubt);
    }
  }
  // Where one pick's kernels were never compiled, nor were the others', as on a new machine. Those
  // in the other layout are mostly for the job's compiled form, or else for its eager one.
  std::optional<BackgroundCompile> others;
  if (decision.pick) {
    others.emplace([&picks = decision.table->on(device_name(call.device))->all, &call](
                       int architecture, std::stop_token stop) {
      for (const Pick& pick : picks) {
        if (stop.stop_requested() || pick.selector.pattern.routes.empty()) continue;
        if (pick.problem.channels_last != call.problem.channels_last) continue;
        compile_ahead_for(pick.problem, pick.selector.pattern, architecture, stop);
      }
    });
  }
  files_that_missed();  // forgets what other work has compiled
  const CachedPlan plan = Preparation(decision, call, run).prepare();
  if (const auto files = files_that_missed(); files && decision.pick && first_time(*files)) {
    TORCH_WARN("convscope: the pick for ", call.problem.describe(),
               " had to be compiled, since it ", "is not in ", *files,
               ". Make the file again, with these picks and in this image.");
  }
  return plan;
}

std::string alternatives(const Call& call) {
  std::vector<std::string> ids;
  try {
    factory_for(call).offer(Selector(), [&](std::unique_ptr<Algorithm> algorithm) {
      const std::string id = algorithm->id.text();
      if (algorithm->id.is_cudnn() && !std::ranges::count(ids, id)) ids.push_back(id);
      if (ids.size() < kSuggestions) throw Refused("more are wanted");
    });
  } catch (const Refused&) {
    // There were fewer than that.
  }
  ids.push_back(AlgorithmId::native().text());
  return c10::Join(", ", ids);
}

}  // namespace convscope
