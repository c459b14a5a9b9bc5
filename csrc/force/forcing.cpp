#include "force/forcing.h"

#include <c10/core/DeviceGuard.h>

#include <span>

#include "algorithms/factory.h"
#include "algorithms/native.h"
#include "algorithms/rig.h"
#include "aten/device.h"
#include "aten/label.h"
#include "force/plan_cache.h"
#include "seam/blocks.h"

namespace convscope {
namespace {

constexpr size_t kSuggestions = 4;

std::string request_key(const Decision& decision, const Call& call) {
  std::string key(call.problem.bytes());
  key += {static_cast<char>(call.device), static_cast<char>(decision.inner_bans),
          decision.rule->check};
  key += decision.selector;
  for (const Rule* ban : decision.bans) {
    for (const std::string& selector : ban->selectors) key.append(" ").append(selector);
    key += " <" + std::to_string(ban->max_workspace.value_or(-1));
  }
  return key;
}

std::string alternatives(const Call& call) {
  std::vector<std::string> ids;
  try {
    Factory(call.problem, call.device).offer("", [&](std::unique_ptr<Algorithm> algorithm) {
      if (!std::ranges::count(ids, algorithm->id)) ids.push_back(algorithm->id);
      return ids.size() == kSuggestions;
    });
  } catch (const Refused&) {
    // There were fewer than that.
  }
  if (!std::ranges::count(ids, kNative)) ids.push_back(kNative);
  return c10::Join(", ", ids);
}

// Prepares the first algorithm that the decision allows and that really runs.
class Search {
 public:
  Search(const Decision& decision, const Call& call, std::function<void(const Algorithm&)> run)
      : decision_(decision), factory_(call.problem, call.device), run_(std::move(run)) {}

  Prepared prepare() {
    Prepared prepared;
    try {
      if (!decision_.selector.empty()) {
        try {
          prepared.algorithm = first_allowed(decision_.selector, decision_.inner_bans);
          return prepared;
        } catch (const Refused&) {
          if (!met_ban_) throw;
          prepared.overruled = true;
        }
      }
      prepared.algorithm = first_allowed("", decision_.bans.size());
    } catch (const Refused& refusal) {
      if (out_of_memory_) std::rethrow_exception(out_of_memory_);  // it may pass, so it is not kept
      prepared.refusal = refusal.what();
    }
    return prepared;
  }

 private:
  std::shared_ptr<const Algorithm> first_allowed(const std::string& selector, size_t ban_count) {
    const std::span bans(decision_.bans.data(), ban_count);
    const auto objection = [&](const std::string& id, Notes notes) -> std::string {
      for (const Rule* ban : bans) {
        for (const std::string& banned : ban->selectors) {
          if (!selects(banned, id, notes)) continue;
          met_ban_ = true;
          return id + " is banned, and nothing else is left";
        }
      }
      return "";
    };
    std::shared_ptr<const Algorithm> taken;
    const auto take = [&](std::unique_ptr<Algorithm> algorithm) {
      for (const Rule* ban : bans) {
        if (!ban->max_workspace || algorithm->cudnn_workspace_bytes() <= *ban->max_workspace)
          continue;
        met_ban_ = true;
        throw Refused("nothing fits in " + std::to_string(*ban->max_workspace) +
                      " bytes of workspace");
      }
      try {
        run_(*algorithm);
      } catch (const c10::OutOfMemoryError&) {
        // As in PyTorch, the next algorithm may need less. A named one has no next.
        if (!selector.empty() || !algorithm->workspace_bytes.value_or(0)) throw;
        out_of_memory_ = std::current_exception();
        return false;
      }
      taken = std::move(algorithm);
      return true;
    };
    factory_.offer(selector, take, objection);
    return taken;
  }

  const Decision& decision_;
  Factory factory_;
  std::function<void(const Algorithm&)> run_;
  bool met_ban_ = false;
  std::exception_ptr out_of_memory_;
};

void warn_if_wrong(const Algorithm& algorithm, const Decision& decision, const Origin& origin,
                   const Call& call) {
  if (algorithm.id == kNative || is_capturing(call.device) ||
      !first_time(std::string(call.problem.bytes()) + algorithm.id)) {
    return;
  }
  std::string finding;
  try {
    const Verdict verdict = Rig(call.problem, call.device).check(algorithm);
    if (!verdict.fault.empty()) finding = "gives wrong results: " + verdict.fault;
  } catch (const Refused& refusal) {
    finding = std::string("could not be checked: ") + refusal.what();
  } catch (const c10::OutOfMemoryError&) {
    finding = "could not be checked: out of memory";
  }
  if (finding.empty()) return;
  TORCH_WARN("convscope: for ", describe_site(*decision.rule, origin, call), ", ", algorithm.id,
             " ", finding);
}

Forced give_up(const Decision& decision, const Origin& origin, const Call& call,
               std::string reason) {
  const std::string what = decision.selector.empty() ? "no algorithm" : decision.selector;
  const auto message = [&] {
    return "convscope: " + what + (decision.selector.empty() ? " can run " : " cannot run ") +
           describe_site(*decision.rule, origin, call) + ": " + reason + ".";
  };
  // An id means nothing for the problems that a double backward makes up.
  TORCH_CHECK(decision.rule->fallback || origin.second_order, message(),
              " These would work: ", alternatives(call),
              ". Or allow falling back to PyTorch's own pick.");
  if (first_time(*decision.rule, std::string(call.problem.bytes()) + what + reason)) {
    TORCH_WARN(message(), " PyTorch's own pick runs instead.");
  }
  return {{}, nullptr, "fallback", what + ": " + reason};
}

}  // namespace

Forced run_decision(const Decision& decision, const Origin& origin, const Call& call,
                    Tensors tensors, const std::optional<std::string>& label) {
  const Problem& problem = call.problem;
  const c10::DeviceGuard device(tensors[kInput].device());
  // A backward may run under autocast, which must not recast the operations inside a route.
  const c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  tensors[problem.result()] = at::Tensor();
  for (at::Tensor& tensor : tensors) {
    if (problem.rank == 1 && tensor.defined()) tensor = tensor.unsqueeze(2);
  }
  at::Tensor result;
  const auto run = [&](const Algorithm& algorithm) {
    std::optional<ProfilerLabel> range;
    if (label) range.emplace(*label, problem, algorithm.id);
    result = algorithm.run(tensors);
  };

  const std::string key = request_key(decision, call);
  Prepared prepared;
  try {
    if (const Prepared* cached = find_prepared(key)) {
      prepared = *cached;
      if (prepared.algorithm) run(*prepared.algorithm);
    } else {
      prepared = Search(decision, call, run).prepare();
      store_prepared(key, prepared);
      if (prepared.algorithm && decision.rule->check) {
        warn_if_wrong(*prepared.algorithm, decision, origin, call);
      }
    }
  } catch (const Refused& refusal) {
    return give_up(decision, origin, call, refusal.what());
  } catch (const c10::OutOfMemoryError&) {
    if (!decision.rule->fallback) throw;
    return give_up(decision, origin, call, "out of memory");
  }
  if (!prepared.algorithm) return give_up(decision, origin, call, prepared.refusal);

  if ((prepared.algorithm->notes & kRuntimeCompiled) && is_capturing(call.device)) {
    keep_for_ever(prepared.algorithm);
  }
  if (call.result_channels_last && !problem.channels_last) result = packed(result, true);
  if (problem.rank == 1) result = result.squeeze(2);
  return {std::move(result), std::move(prepared.algorithm),
          prepared.overruled ? "ban" : decision.chosen, ""};
}

}  // namespace convscope
