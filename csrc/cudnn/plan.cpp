#include "cudnn/plan.h"

#include "core/operation.h"
#include "gpu/kernel_file.h"
#include "gpu/launcher.h"

namespace convscope {
namespace {

std::string kernel_file_key(Problem problem, const AlgorithmId& id) {
  const char* fused = problem.bias == Bias::Fused ? " with its bias" : "";
  problem.bias = Bias::None;  // otherwise these three are no part of the graph
  problem.deterministic = problem.allow_tf32 = false;
  return "cuDNN " + std::to_string(cudnnGetVersion()) + " sm_" +
         std::to_string(current_architecture()) + 'x' +
         std::to_string(device_attribute(cudaDevAttrMultiProcessorCount)) + ' ' + id.text() + ' ' +
         problem.to_json().text() + fused;
}

// A plan's JSON holds what cuDNN compiled for it.
std::optional<Descriptor> loaded_plan(const std::string& key, cudnnHandle_t handle) {
  const std::optional<std::string> json = loaded_kernel(key);
  if (!json) return std::nullopt;
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  try {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, json->size() + 1,
             json->c_str());
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &handle);
    plan.finalize("saved plan");
  } catch (const Refused&) {
    return std::nullopt;  // it is compiled instead, and that is reported
  }
  return plan;
}

Descriptor new_plan(const EngineConfig& config, const Target& target) {
  Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  plan.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config.descriptor);
  if (target.handle) {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &target.handle);
  } else {
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *target.properties);
  }
  plan.finalize("plan");
  return plan;
}

}  // namespace

Plan::Plan(const Graph& graph, const EngineConfig& config)
    : x_(x_role(graph.problem())),
      y_(y_role(graph.problem())),
      tensors_(graph.problem().bias == Bias::Fused ? 4 : 3) {
  const Target& target = graph.target();
  if (!target.handle || !(config.notes & kRuntimeCompiled)) {
    plan_ = new_plan(config, target);
  } else if (const std::string key = kernel_file_key(graph.problem(), config.id);
             auto loaded = loaded_plan(key, target.handle)) {
    plan_ = *std::move(loaded);
  } else {
    plan_ = new_plan(config, target);
    note_missing_kernel();
    offer_to_kernel_file(key, [&] { return cudnn_json(); });
  }
  id = config.id;
  notes = config.notes;
  workspace_bytes = read_integer(plan_.raw(), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

void Plan::run(cudnnHandle_t handle, const Pointers& data, void* workspace) const {
  void* const pointers[] = {data[x_], data[kWeight], data[y_], data[kBias]};
  Descriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, tensors_, pointers);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, tensors_, kTensorIds.data());
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, &workspace);
  pack.finalize("variant pack");
  check(cudnnBackendExecute(handle, plan_.raw(), pack.raw()), "execution");
}

std::string Plan::cudnn_json() const {
  return read_text(plan_.raw(), CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION);
}

}  // namespace convscope
