// What the driver tells of a CUDA graph: while it is captured, and once it has been.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <optional>
#include <unordered_map>

#include "core/json.h"

namespace convscope {

// On any thread. Then the hook must see and name every call, even with no block open.
inline std::atomic<bool> capture_is_running = false;

// The same for all the streams that one capture has spread to. Nothing if this is in none.
std::optional<uint64_t> capture_id(cudaStream_t stream);

using NodeList = std::vector<cudaGraphNode_t>;

// The nodes that the stream's next work will wait for. Throws Refused.
NodeList last_nodes(cudaStream_t stream);

// A copy of a graph's shape, which outlives the graph.
class GraphNodes {
 public:
  explicit GraphNodes(cudaGraph_t graph);  // throws Refused

  std::vector<size_t> places_of(const NodeList& nodes) const;  // throws Refused
  Json to_json() const;

 private:
  struct GraphNode {
    std::string name;  // a kernel's, mangled; "memset" or "memcpy"; or empty if it runs nothing
    std::vector<unsigned> grid;
    std::vector<size_t> after;
  };

  std::unordered_map<cudaGraphNode_t, size_t> places_;
  std::vector<GraphNode> nodes_;
};

}  // namespace convscope
