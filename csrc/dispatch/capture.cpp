#include "dispatch/capture.h"

#include <c10/cuda/CUDAStream.h>

#include "aten/label.h"
#include "aten/process.h"
#include "core/errors.h"

namespace convscope {
namespace {

struct RunningCapture {
  std::optional<uint64_t> id;
  CapturedGraph graph;
};

// By the stream that began each. Guarded by state_mutex().
std::map<cudaStream_t, RunningCapture>& running_captures() {
  static auto& captures = *new std::map<cudaStream_t, RunningCapture>;
  return captures;
}

thread_local CallCapture* followed_call = nullptr;

}  // namespace

Json CapturedGraph::to_json() const {
  if (!nodes) return Json::object({{"failure", failure}});
  std::vector<Json> all;
  for (const CapturedCall& call : calls) {
    std::vector<Json> boundaries;
    for (const auto& [opens, last] : call.boundaries) {
      boundaries.push_back(std::vector<Json>{opens, nodes->places_of(last)});
    }
    all.push_back(boundaries);
  }
  return Json::object({{"nodes", nodes->to_json()}, {"calls", all}});
}

void begin_capture(cudaStream_t stream) {
  const auto id = capture_id(stream);
  const std::lock_guard lock(state_mutex());
  running_captures()[stream] = {id, {}};
  capture_is_running = true;
}

std::shared_ptr<const CapturedGraph> end_capture(cudaStream_t stream, cudaGraph_t graph) {
  std::unique_lock lock(state_mutex());
  const auto running = running_captures().extract(stream);
  capture_is_running = !running_captures().empty();
  lock.unlock();
  if (!running || !graph) return nullptr;
  const auto captured = std::make_shared<CapturedGraph>(std::move(running.mapped().graph));
  if (captured->calls.empty()) return captured;
  try {
    GraphNodes nodes(graph);
    for (const CapturedCall& call : captured->calls) {
      if (!call.failure.empty()) throw Refused(call.failure);
      for (const auto& boundary : call.boundaries) nodes.places_of(boundary.last_nodes);
    }
    captured->nodes = std::move(nodes);
  } catch (const Refused& refusal) {
    captured->failure = refusal.what();
  }
  return captured;
}

std::unique_ptr<CallCapture> CallCapture::if_captured(const CallContext& context, bool benchmark,
                                                      const StepHint& hint) {
  if (!capture_is_running || followed_call) return nullptr;
  const cudaStream_t stream = c10::cuda::getCurrentCUDAStream().stream();
  const auto id = capture_id(stream);
  if (!id) return nullptr;
  return std::make_unique<CallCapture>(CapturedCall{context, benchmark, hint}, stream, *id);
}

CallCapture::CallCapture(CapturedCall call, cudaStream_t stream, uint64_t capture)
    : call_(std::move(call)), stream_(stream), capture_(capture) {
  followed_call = this;
  note_boundary(kCallMark);
  // Another thread that inherits the callback has no call to follow.
  callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& scope) -> std::unique_ptr<at::ObserverContext> {
        if (followed_call) followed_call->note_boundary(*scope.name() ? scope.name() : "unnamed");
        return nullptr;
      },
      [](const at::RecordFunction&, at::ObserverContext*) {
        if (followed_call) followed_call->note_boundary("");
      }));
}

CallCapture::~CallCapture() {
  at::removeCallback(callback_);
  note_boundary("");
  followed_call = nullptr;
  if (call_.passes.empty()) return;
  const std::lock_guard lock(state_mutex());
  for (auto& [stream, running] : running_captures()) {
    if (running.id == capture_) running.graph.calls.push_back(call_);
  }
}

void CallCapture::add(const Call& call, const Outcome& outcome) {
  // A replay makes no choice, and spends no time on one.
  Outcome& replayed = call_.passes.emplace_back(call, outcome).second;
  if (replayed.chosen == Chosen::Heuristic || replayed.chosen == Chosen::Autotuned) {
    replayed.chosen = Chosen::Cached;
  }
  replayed.trials.clear();
  replayed.tuning_seconds = replayed.planning_seconds = 0;
}

void CallCapture::note_boundary(std::string opens) {
  try {
    call_.boundaries.push_back({std::move(opens), last_nodes(stream_)});
  } catch (const Refused& refusal) {
    call_.failure = refusal.what();
  }
}

}  // namespace convscope
