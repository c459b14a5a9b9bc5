// Builds, checks and times algorithms for one problem: what a worker process does for its parent.
// Free of ATen, because the bindings include it. Every result is JSON.
#pragma once

#include <memory>

#include "core/problem.h"
#include "core/timer.h"

namespace convscope {

class Bench {
 public:
  // As an id: PyTorch's own call, through the dispatcher, under the flags and the plan cache of
  // the calling thread.
  // Likewise `copy:input`, `copy:weight` and `copy:output` bring a tensor over from the other
  // layout.
  static constexpr const char* kPyTorch = "pytorch";

  Bench(const Problem& problem, int device);
  ~Bench();

  std::string backend();  // the one that PyTorch would use
  Json candidates(bool legacy, size_t route_engines);
  Json engines();
  Json legacy_find(int64_t workspace_bytes);

  // An empty selector stands for the first choice of PyTorch's heuristic mode.
  Json build(const std::string& selector);
  // These take the id that build returned.
  Json check(const std::string& id);
  Json time(const std::string& id, const TimerOptions& options, double estimate_us);
  double run(const std::string& id, int times);  // waits; returns wall microseconds for each
  std::string cudnn_json(const std::string& id);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The same lists for a GPU that is only described. Plans are built to learn their workspace.
Json predicted_candidates(const Problem& problem, const std::string& properties, int architecture,
                          bool with_engines);

std::vector<std::string> route_names();

}  // namespace convscope
