#include "record/graph_nodes.h"

#include <c10/util/Type.h>
#include <cuda.h>

#include "core/errors.h"
#include "gpu/driver.h"

namespace convscope {
namespace {

// Not through the runtime, which cannot name a kernel that another library launched, and which
// would keep an error of ours for the job's next check. All of these came with CUDA 12.3 or before.
using GraphQuery = DriverFunction<Refused>;

NodeList nodes_in(CUgraph graph) {
  static const GraphQuery get("cuGraphGetNodes");
  size_t count = 0;
  get(graph, kNoPointer, &count);
  NodeList nodes(count);
  if (count) get(graph, nodes.data(), &count);
  return nodes;
}

// The edges must be asked for too, or the driver refuses where one lets kernels overlap.
NodeList nodes_before(CUgraphNode node) {
  static const GraphQuery get("cuGraphNodeGetDependencies_v2");
  size_t count = 0;
  get(node, kNoPointer, kNoPointer, &count);
  NodeList nodes(count);
  std::vector<CUgraphEdgeData> edges(count);
  if (count) get(node, nodes.data(), edges.data(), &count);
  return nodes;
}

std::pair<std::string, std::vector<unsigned>> name_and_grid(CUgraphNode node) {
  static const GraphQuery get_type("cuGraphNodeGetType");
  static const GraphQuery get_launch("cuGraphKernelNodeGetParams_v2");
  static const GraphQuery get_function_name("cuFuncGetName");
  static const GraphQuery get_kernel_name("cuKernelGetName");
  CUgraphNodeType type;
  get_type(node, &type);
  if (type == CU_GRAPH_NODE_TYPE_MEMSET) return {"memset", {}};
  if (type == CU_GRAPH_NODE_TYPE_MEMCPY) return {"memcpy", {}};
  if (type != CU_GRAPH_NODE_TYPE_KERNEL) return {};
  CUDA_KERNEL_NODE_PARAMS_v2 launch = {};
  get_launch(node, &launch);
  const char* name = "";
  launch.func ? get_function_name(&name, launch.func) : get_kernel_name(&name, launch.kern);
  return {name, {launch.gridDimX, launch.gridDimY, launch.gridDimZ}};
}

}  // namespace

std::optional<uint64_t> capture_id(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  if (stream) cudaStreamGetCaptureInfo(stream, &status, &id);  // the default one cannot capture
  return status == cudaStreamCaptureStatusActive ? std::optional<uint64_t>(id) : std::nullopt;
}

NodeList last_nodes(cudaStream_t stream) {
  static const GraphQuery get("cuStreamGetCaptureInfo_v3");
  CUstreamCaptureStatus status;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  get(stream, &status, kNoPointer, kNoPointer, &nodes, &edges, &count);
  if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE) throw Refused("its capture was broken off");
  return {nodes, nodes + count};
}

GraphNodes::GraphNodes(cudaGraph_t graph) {
  const NodeList nodes = nodes_in(graph);
  for (const CUgraphNode node : nodes) places_.emplace(node, places_.size());
  for (const CUgraphNode node : nodes) {
    auto [name, grid] = name_and_grid(node);
    nodes_.push_back({std::move(name), std::move(grid), places_of(nodes_before(node))});
  }
}

std::vector<size_t> GraphNodes::places_of(const NodeList& nodes) const {
  std::vector<size_t> places;
  for (const CUgraphNode node : nodes) {
    const auto found = places_.find(node);
    if (found == places_.end()) throw Refused("a captured node is missing from it");
    places.push_back(found->second);
  }
  return places;
}

Json GraphNodes::to_json() const {
  std::vector<Json> nodes;
  for (const GraphNode& node : nodes_) {
    nodes.push_back(Json::object({{"name", c10::demangle(node.name.c_str())},
                                  {"mangled", node.name},
                                  {"grid", node.grid},
                                  {"after", node.after}}));
  }
  return nodes;
}

}  // namespace convscope
