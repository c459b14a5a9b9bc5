// A problem as a cuDNN operation graph, described exactly as PyTorch describes it.
#pragma once

#include <memory>

#include "core/descriptor.h"
#include "core/problem.h"

namespace convscope {

// A real GPU (a handle), or a description of one, which is enough to list but not to run.
struct Target {
  cudnnHandle_t handle = nullptr;
  std::shared_ptr<Descriptor> properties;

  static Target described_by(const std::string& properties_json);  // throws std::invalid_argument
};

std::string device_properties_json(int device);

// The ids under which a graph knows x, w and y.
constexpr std::array<int64_t, 3> kTensorIds = {'x', 'w', 'y'};

class Graph {
 public:
  Graph(const Problem& problem, Target target);

  const Problem& problem() const { return problem_; }  // lifted
  const Target& target() const { return target_; }
  const Descriptor& descriptor() const { return graph_; }

 private:
  Problem problem_;
  Target target_;
  Descriptor graph_{CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR};
};

}  // namespace convscope
