// Notes what each call puts into a CUDA graph, so that the graph's replays can stand for the call.
//
// A replay runs no operator. So the capture keeps what torch.profiler would have seen of the host:
// each operator and label within the call, and which nodes the stream had reached as it began and
// ended. python/convscope/traces/replays.py joins that to a replay's kernels.
#pragma once

#include <ATen/record_function.h>

#include "aten/call.h"
#include "force/call_context.h"
#include "record/graph_nodes.h"
#include "record/outcome.h"

namespace convscope {

struct CapturedCall {
  struct Boundary {
    std::string opens;  // the name of what begins here, or empty if the innermost one ends
    NodeList last_nodes;
  };

  CallContext context;
  bool benchmark;
  StepHint hint;
  std::vector<std::pair<Call, Outcome>> passes = {};
  std::vector<Boundary> boundaries = {};
  std::string failure = {};  // why some are missing
};

struct CapturedGraph {
  std::vector<CapturedCall> calls;
  std::optional<GraphNodes> nodes;  // unless there is no call, or `failure` says why not
  std::string failure;
  Serial serial = next_serial();

  Json to_json() const;
};

void begin_capture(cudaStream_t stream);
// `graph` is null if the capture failed. The result is null then, or if its beginning was not seen.
std::shared_ptr<const CapturedGraph> end_capture(cudaStream_t stream, cudaGraph_t graph);

// Follows one call on this thread, and hands it to its capture at the end.
class CallCapture {
 public:
  // Null unless the current stream is being captured.
  static std::unique_ptr<CallCapture> if_captured(const CallContext& context, bool benchmark,
                                                  const StepHint& hint);
  CallCapture(CapturedCall call, cudaStream_t stream, uint64_t capture);
  CallCapture(const CallCapture&) = delete;
  ~CallCapture();

  void add(const Call& call, const Outcome& outcome);

 private:
  void note_boundary(std::string opens);

  CapturedCall call_;
  cudaStream_t stream_;
  uint64_t capture_;
  at::CallbackHandle callback_;
};

}  // namespace convscope
