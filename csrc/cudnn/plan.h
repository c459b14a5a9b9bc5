// An execution plan of the graph API.
#pragma once

#include "core/runner.h"
#include "cudnn/engines.h"

namespace convscope {

class Plan final : public Runner {
 public:
  // The slow step: cuDNN loads the kernels, or compiles them. Throws Refused.
  Plan(const Graph& graph, const EngineConfig& config);

  void run(cudnnHandle_t handle, const Pointers& data, void* workspace) const override;

  // cuDNN's own account of the plan, graph included.
  std::string cudnn_json() const;

 private:
  Role x_, y_;
  int64_t tensors_;
  Descriptor plan_{CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR};
};

}  // namespace convscope
