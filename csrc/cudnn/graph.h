// A problem as a cuDNN operation graph, described exactly as PyTorch describes it.
#pragma once

#include <memory>

#include "core/problem.h"
#include "cudnn/descriptor.h"

namespace convscope {

#if CUDNN_VERSION < 90800
// cuDNN 9.8's numbers, for older headers. graph.cpp keeps them from an older library.
constexpr auto CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR = cudnnBackendDescriptorType_t(38);
constexpr auto CUDNN_ATTR_DEVICEPROP_DEVICE_ID = Attribute(2700);
constexpr auto CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION = Attribute(2702);
constexpr auto CUDNN_ATTR_ENGINE_DEVICEPROP = Attribute(1307);
constexpr auto CUDNN_ATTR_ENGINEHEUR_DEVICEPROP = Attribute(204);
constexpr auto CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP = Attribute(407);
#endif

// A real GPU (a handle), or a description of one, which is enough to list but not to run.
struct Target {
  cudnnHandle_t handle = nullptr;
  std::shared_ptr<Descriptor> properties;

  // Throws std::invalid_argument, or Refused if cuDNN is too old for this.
  static Target described_by(const std::string& properties_json);
};

std::string device_properties_json(int device);

// The ids under which a graph knows x, w, y and a fused bias.
constexpr std::array<int64_t, 4> kTensorIds = {'x', 'w', 'y', 'b'};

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
