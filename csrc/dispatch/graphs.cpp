#include "dispatch/graphs.h"

#include <cuda_runtime_api.h>

#include "dispatch/blocks.h"
#include "dispatch/capture.h"
#include "dispatch/replay.h"
#include "force/decision.h"
#include "record/jump_slot.h"

namespace convscope {
namespace {

struct Replayable {
  std::shared_ptr<const CapturedGraph> captured;  // null if it was captured before we listened
  std::weak_ptr<RuleStack::element_type> judged_under;
};

// Guarded by state_mutex().
struct KnownGraphs {
  std::map<cudaGraph_t, std::shared_ptr<const CapturedGraph>> captured;
  std::map<cudaGraphExec_t, Replayable> replayable;
};

KnownGraphs& known_graphs() {
  static KnownGraphs* const graphs = new KnownGraphs;
  return *graphs;
}

void say_ignored(const Rule& rule, const std::string& what) {
  const std::string message =
      "convscope: a CUDA graph that was captured before this block opened "
      "is replayed, so the block has no effect on " +
      what + ". Open the block before the warm-up and the capture.";
  TORCH_CHECK(!rule.is_strict(), message);
  if (rule.first_time_here("replayed graph")) TORCH_WARN(message);
}

// The same for two blocks that ask the same of a call.
std::string wish_of(const std::optional<Decision>& decision) {
  return decision ? decision->selector->text + '\n' + decision->bans_text() : "";
}

void judge_replayed(const CallContext& then, const Call& call, const RuleStack& open) {
  const CallContext now{then.layer, open, then.second_order, then.epoch};
  const auto is_new = [&](const Rule* rule) {
    return !then.rules || std::ranges::none_of(*then.rules, [&](auto& r) { return &*r == rule; });
  };
  Misses misses, earlier_misses;
  const auto decision = decide(now, call, NearbyOffer::Pick, misses);
  for (const auto& [rule, why] : misses) {
    if (why == Miss::Unseen && rule->is_strict() && is_new(rule)) {
      say_ignored(*rule, call.problem.describe() + ", which has no pick either");
    }
  }
  if (!decision || decision->chosen == Chosen::Unseen) return;
  const Rule* ignored = is_new(decision->rule) ? decision->rule : nullptr;
  for (const auto& rule : *open) {
    const Ban* ban = std::get_if<Ban>(&rule->action);
    const auto binding = std::span(decision->bans).first(decision->inner_bans);
    if (!ignored && std::ranges::count(binding, ban) && is_new(rule.get())) ignored = rule.get();
  }
  if (ignored &&
      wish_of(decision) != wish_of(decide(then, call, NearbyOffer::Pick, earlier_misses))) {
    say_ignored(*ignored, "its convolutions, such as " + describe_site(*ignored, now, call));
  }
}

void judge_replay(const CapturedGraph* graph, const RuleStack& open) {
  if (!graph) {
    for (const auto& rule : *open) say_ignored(*rule, "any convolutions in it");
    return;
  }
  for (const CapturedCall& call : graph->calls) {
    for (const auto& pass : call.passes) judge_replayed(call.context, pass.first, open);
  }
}

cudaError_t on_begin_capture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const cudaError_t status = original<cudaStreamBeginCapture>(stream, mode);
  if (status == cudaSuccess) begin_capture(stream);
  return status;
}

cudaError_t on_end_capture(cudaStream_t stream, cudaGraph_t* graph) {
  const cudaError_t status = original<cudaStreamEndCapture>(stream, graph);
  if (auto captured = end_capture(stream, status == cudaSuccess && graph ? *graph : nullptr)) {
    const std::lock_guard lock(state_mutex());
    known_graphs().captured[*graph] = std::move(captured);
  }
  return status;
}

cudaError_t on_instantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long flags) {
  const cudaError_t status = original<cudaGraphInstantiateWithFlags>(made, graph, flags);
  if (status != cudaSuccess) return status;
  const std::lock_guard lock(state_mutex());
  KnownGraphs& graphs = known_graphs();
  graphs.replayable[*made] = {graphs.captured[graph], {}};
  return status;
}

// This may throw, through PyTorch's replay, before anything is launched.
cudaError_t on_launch(cudaGraphExec_t graph, cudaStream_t stream) {
  if (!block_is_open || capture_id(stream)) return original<cudaGraphLaunch>(graph, stream);
  std::unique_lock lock(state_mutex());
  const Replayable known = known_graphs().replayable[graph];
  lock.unlock();
  if (const RuleStack open = open_blocks()->rules; open && known.judged_under.lock() != open) {
    judge_replay(known.captured.get(), open);
    lock.lock();
    known_graphs().replayable[graph].judged_under = open;
    lock.unlock();
  }
  cudaError_t status = cudaSuccess;
  watch_replay(known.captured,
               [&] { return (status = original<cudaGraphLaunch>(graph, stream)) == cudaSuccess; });
  return status;
}

cudaError_t on_destroy_graph(cudaGraph_t graph) {
  {
    const std::lock_guard lock(state_mutex());
    known_graphs().captured.erase(graph);
  }
  return original<cudaGraphDestroy>(graph);
}

cudaError_t on_destroy_replayable(cudaGraphExec_t graph) {
  {
    const std::lock_guard lock(state_mutex());
    known_graphs().replayable.erase(graph);
  }
  return original<cudaGraphExecDestroy>(graph);
}

}  // namespace

void listen_to_graphs() {
  hook<cudaStreamEndCapture>("cudaStreamEndCapture", on_end_capture);
  hook<cudaStreamBeginCapture>("cudaStreamBeginCapture", on_begin_capture);
  // Since CUDA 12 these two are one function.
  hook<cudaGraphInstantiateWithFlags>("cudaGraphInstantiate", on_instantiate);
  hook<cudaGraphInstantiateWithFlags>("cudaGraphInstantiateWithFlags", on_instantiate);
  hook<cudaGraphDestroy>("cudaGraphDestroy", on_destroy_graph);
  hook<cudaGraphExecDestroy>("cudaGraphExecDestroy", on_destroy_replayable);
  hook<cudaGraphLaunch>("cudaGraphLaunch", on_launch);
}

}  // namespace convscope
