// Builds, checks and times algorithms for one problem, under torch's flags as they stand.
// Free of ATen, because the bindings include it. Results are JSON, in the shapes of the replies in
// python/convscope/bench/protocol.py.
//
// Refused and DeviceFault are about the algorithm or the device. Any other exception is our own.
#pragma once

#include <memory>

#include "core/problem.h"
#include "gpu/timer.h"

namespace convscope {

class Bench {
 public:
  Bench(const Problem& problem, int device);
  ~Bench();

  Json candidates(bool legacy, size_t route_engines, const std::vector<std::string>& without);
  Json engines();
  Json legacy_find(int64_t workspace_bytes);

  // An empty selector stands for the first choice of PyTorch's heuristic mode.
  Json build(const std::string& selector);
  // These take an id, as build returns it.
  Json check(const std::string& id);
  // The check of a job's calls, on these bytes of the two operands in row-major order.
  Json replay(const std::string& id, const std::array<std::string_view, 2>& operands);
  Json time(const std::string& id, const TimerOptions& options, double estimate_us);
  double run(const std::string& id, int times);  // waits; returns wall microseconds for each
  std::string cudnn_json(const std::string& id);

  // PyTorch's own call, through the dispatcher, with the plan cache of the calling thread.
  double run_pytorch(int times);
  // Bringing "input", "weight" or "output" over from the other layout, as PyTorch does.
  Json time_copy(const std::string& tensor, const TimerOptions& options);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The same lists for a GPU that is only described. Plans are built to learn their workspace.
// Both throw std::invalid_argument if cuDNN rejects the description.
Json predicted_candidates(const Problem& problem, const std::string& properties, int architecture);
Json predicted_engines(const Problem& problem, const std::string& properties, int architecture);

}  // namespace convscope
