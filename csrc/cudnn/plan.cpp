#include "cudnn/plan.h"

#include "core/operation.h"

namespace convscope {

Plan::Plan(const Graph& graph, const EngineConfig& config)
    : x_(x_role(graph.problem())), y_(y_role(graph.problem())) {
  const Target& target = graph.target();
  plan_.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config.descriptor);
  if (target.handle) {
    plan_.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &target.handle);
  } else {
    plan_.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *target.properties);
  }
  plan_.finalize("plan");
  id = config.id;
  notes = config.notes;
  workspace_bytes = read_integer(plan_.raw(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

void Plan::run(cudnnHandle_t handle, const Pointers& data, void* workspace) const {
  void* const pointers[] = {data[x_], data[kWeight], data[y_]};
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, kTensorIds.size(), pointers);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kTensorIds.size(),
           kTensorIds.data());
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
  pack.finalize("variant pack");
  check(cudnnBackendExecute(handle, plan_.raw(), pack.raw()), "execution");
}

std::string Plan::cudnn_json() const {
  return read_text(plan_.raw(), CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION);
}

}  // namespace convscope
