#include "dispatch/replay.h"

#include "aten/label.h"
#include "aten/silence.h"
#include "dispatch/blocks.h"
#include "dispatch/capture.h"

namespace convscope {
namespace {

struct TracedGraph {
  std::shared_ptr<const CapturedGraph> graph;
  std::vector<std::vector<std::string>> row_marks;  // for each call
};

// By serial. Guarded by state_mutex().
std::map<Serial, TracedGraph>& traced_graphs() {
  static auto& graphs = *new std::map<Serial, TracedGraph>;
  return graphs;
}

StepHint replayed_hint(const CapturedCall& call, bool within_backward) {
  StepHint hint = call.hint;
  hint.in_backward |= within_backward;
  return hint;
}

// Nothing can come between a graph's calls, so it begins one step at most, however many it holds.
void tell_step_hooks_of(const CapturedGraph& graph) {
  const auto blocks = open_blocks();
  const bool within_backward = in_backward();
  for (const auto& step_hook : blocks->step_hooks) {
    std::optional<StepStart> first;
    for (const CapturedCall& captured : graph.calls) {
      const Call& call = captured.passes.front().first;
      const auto sizes = std::span(call.problem.input).first(call.problem.rank + 2);
      const auto start =
          step_hook->observe(replayed_hint(captured, within_backward), sizes, call.device);
      if (!first) first = start;
    }
    if (!first || capture_is_running) continue;
    SilentWarnings silent;  // as in tell_step_hooks
    step_hook->step_begins(*first);
  }
}

void count_replay(Recorder& recorder, const std::shared_ptr<const CapturedGraph>& graph) {
  const bool within_backward = in_backward(), is_traced = &recorder == traced_recorder;
  TracedGraph traced{graph, {}};
  for (const CapturedCall& captured : graph->calls) {
    const CallFacts facts{.layer = captured.context.layer.get(),
                          .benchmark = captured.benchmark,
                          .captured = false,
                          .hint = replayed_hint(captured, within_backward),
                          .replayed = true};
    if (is_traced) traced.row_marks.emplace_back();
    for (const auto& [call, outcome] : captured.passes) {
      const auto place = recorder.add(call, outcome, facts);
      if (place && recorder.options.checker) {
        recorder.options.checker->excuse(*place, "it was captured into a CUDA graph");
      }
      if (is_traced && place && !place->list) {
        traced.row_marks.back().push_back(row_mark(place->row, call.problem.pass, false));
      }
    }
  }
  if (!is_traced) return;
  const std::lock_guard lock(state_mutex());
  traced_graphs().try_emplace(graph->serial, std::move(traced));
}

}  // namespace

void watch_replay(const std::shared_ptr<const CapturedGraph>& graph,
                  c10::function_ref<bool()> launch) {
  if (graph) tell_step_hooks_of(*graph);
  const bool has_calls = graph && !graph->calls.empty();
  {
    std::optional<TraceMark> mark;
    if (has_calls && traced_recorder) mark.emplace(kReplayMark + std::to_string(graph->serial));
    if (!launch()) return;
  }
  const auto blocks = open_blocks();  // which a step hook may have changed
  for (const auto& recorder : blocks->recorders) {
    if (has_calls) count_replay(*recorder, graph);
    if (!graph) {
      recorder->count_skipped("replayed a CUDA graph that was captured before any block opened");
    }
  }
}

Json take_traced_graphs() {
  std::unique_lock lock(state_mutex());
  const auto taken = std::exchange(traced_graphs(), {});
  lock.unlock();
  std::vector<Json> graphs;
  for (const auto& [serial, traced] : taken) {
    graphs.push_back(Json::object({{"mark", kReplayMark + std::to_string(serial)},
                                   {"capture", traced.graph->to_json()},
                                   {"row_marks", traced.row_marks}}));
  }
  return graphs;
}

}  // namespace convscope
