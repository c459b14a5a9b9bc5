#include "record/graph_nodes.h"

#include <c10/util/Type.h>
#include <cuda.h>
#include <dlfcn.h>

#include "core/errors.h"

namespace convscope {
namespace {

// Not through the runtime, which cannot name a kernel that another library launched, and which
// would keep an error of ours for the job's next check. All of these came with CUDA 12.3 or before.
template <class... Parameters>
class GraphQuery {
 public:
  explicit GraphQuery(const char* name) : name_(name) {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    function_ = driver ? dlsym(driver, name) : nullptr;
  }

  void operator()(Parameters... arguments) const {
    if (!function_) throw Refused(std::string("the driver is too old to have ") + name_);
    if (const int status = reinterpret_cast<int (*)(Parameters...)>(function_)(arguments...)) {
      throw Refused(std::string(name_) + " failed with CUDA error " + std::to_string(status));
    }
  }

 private:
  const char* name_;
  void* function_;
};

NodeList nodes_in(CUgraph graph) {
  static const GraphQuery<CUgraph, CUgraphNode*, size_t*> get("cuGraphGetNodes");
  size_t count = 0;
  get(graph, nullptr, &count);
  NodeList nodes(count);
  if (count) get(graph, nodes.data(), &count);
  return nodes;
}

// The edges must be asked for too, or the driver refuses where one lets kernels overlap.
NodeList nodes_before(CUgraphNode node) {
  static const GraphQuery<CUgraphNode, CUgraphNode*, CUgraphEdgeData*, size_t*> get(
      "cuGraphNodeGetDependencies_v2");
  size_t count = 0;
  get(node, nullptr, nullptr, &count);
  NodeList nodes(count);
  std::vector<CUgraphEdgeData> edges(count);
  if (count) get(node, nodes.data(), edges.data(), &count);
  return nodes;
}

std::pair<std::string, std::vector<unsigned>> name_and_grid(CUgraphNode node) {
  static const GraphQuery<CUgraphNode, CUgraphNodeType*> get_type("cuGraphNodeGetType");
  static const GraphQuery<CUgraphNode, CUDA_KERNEL_NODE_PARAMS_v2*> get_launch(
      "cuGraphKernelNodeGetParams_v2");
  static const GraphQuery<const char**, CUfunction> get_function_name("cuFuncGetName");
  static const GraphQuery<const char**, CUkernel> get_kernel_name("cuKernelGetName");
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
  static const GraphQuery<CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                          const CUgraphNode**, const CUgraphEdgeData**, size_t*>
      get("cuStreamGetCaptureInfo_v3");
  CUstreamCaptureStatus status;
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  size_t count = 0;
  get(stream, &status, nullptr, nullptr, &nodes, &edges, &count);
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
