#include "record/listener.h"

#include "aten/label.h"
#include "aten/process.h"
#include "aten/recurring_map.h"
#include "cudnn/engines.h"
#include "record/call_listener.h"
#include "record/jump_slot.h"

namespace convscope {
namespace {

constexpr size_t kMostKnownPlans = 20'000;  // twice PyTorch's plan cache

std::atomic<int64_t> outside_hook = 0;
thread_local int unobserved_depth = 0;

// PyTorch's plans belong to one thread. Addresses are reused, so creating a plan forgets its own.
thread_local RecurringMap<const void*, Outcome> known_plans;

const Outcome& describe_plan(RawDescriptor plan, bool with_json) {
  Outcome& what = known_plans[plan];
  try {
    if (what.backend.empty()) {
      what.plan = next_serial();
      what.backend = "cudnn";
      what.chosen = Chosen::Cached;  // unless the call listener sees it being picked
      const EngineConfig config = config_of_plan(plan);
      what.algorithm = config.id.text();
      what.notes = config.notes;
      what.workspace_bytes = read_integer(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
    }
    if (with_json && what.cudnn_json.empty()) {
      what.cudnn_json = read_text(plan, CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION);
    }
  } catch (const std::exception& error) {
    what.reason = std::string("the plan could not be read: ") + error.what();
  }
  return what;
}

template <class Execute>
cudnnStatus_t observe(CallListener& listener, size_t pass, const Outcome& what, Execute execute) {
  std::optional<ProfilerLabel> label;
  if (listener.label) label.emplace(*listener.label, listener.problem(pass), what.algorithm);
  const cudnnStatus_t status = execute();
  listener.executed(pass, what, status == CUDNN_STATUS_SUCCESS);
  return status;
}

cudnnStatus_t on_execute(cudnnHandle_t handle, RawDescriptor plan, RawDescriptor pack) {
  const auto execute = [&] { return original<cudnnBackendExecute>(handle, plan, pack); };
  CallListener* listener = CallListener::current();
  if (!listener) return execute();
  // A plan is first read before its warm-up, which is outside what PyTorch times.
  return observe(*listener, listener->pass_executing(plan),
                 describe_plan(plan, listener->wants_cudnn_json), execute);
}

std::optional<Operation> operation_described_by(cudnnBackendDescriptorType_t type) {
  switch (type) {
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
      return Operation::Forward;
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
      return Operation::BackwardData;
    case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
      return Operation::BackwardFilter;
    default:
      return std::nullopt;
  }
}

cudnnStatus_t on_create(cudnnBackendDescriptorType_t type, RawDescriptor* created) {
  const cudnnStatus_t status = original<cudnnBackendCreateDescriptor>(type, created);
  if (status != CUDNN_STATUS_SUCCESS) return status;
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    if (CallListener* listener = CallListener::current()) listener->plan_created(*created);
    if (Outcome* stale = known_plans.find(*created)) *stale = {};
    if (known_plans.size() >= kMostKnownPlans) known_plans.clear();
  } else if (const auto operation = operation_described_by(type)) {
    if (CallListener* listener = CallListener::current()) {
      listener->search_began(*operation);
    } else if (block_is_open && !UnobservedCall::running()) {
      ++outside_hook;
    }
  }
  return status;
}

cudaError_t on_elapsed(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  const cudaError_t status = original<cudaEventElapsedTime>(milliseconds, start, end);
  CallListener* listener = CallListener::current();
  if (listener && status == cudaSuccess) listener->timed(*milliseconds);
  return status;
}

// The legacy calls have the same argument positions for all three operations.
template <auto Function, Operation operation, class Type = decltype(Function)>
struct LegacyHook;

template <auto Function, Operation operation, class... Arguments>
struct LegacyHook<Function, operation, cudnnStatus_t (*)(Arguments...)> {
  static cudnnStatus_t on_run(Arguments... arguments) {
    const auto execute = [&] { return original<Function>(arguments...); };
    CallListener* listener = CallListener::current();
    if (!listener) return execute();
    const std::tuple all(arguments...);
    LegacyChoice choice{std::get<7>(all)};
    cudnnGetConvolutionMathType(std::get<6>(all), &choice.math);
    const size_t pass = listener->pass_of(operation);
    const Problem& problem = listener->problem(pass);
    const Outcome what = Outcome::of(choice.id(problem), choice.notes(problem), std::get<9>(all));
    return observe(*listener, pass, what, execute);
  }

  static cudnnStatus_t on_get(Arguments... arguments) {
    if (CallListener* listener = CallListener::current()) listener->search_began(operation);
    return original<Function>(arguments...);
  }

  static cudnnStatus_t on_find(Arguments... arguments) {
    const cudnnStatus_t status = on_get(arguments...);
    CallListener* listener = CallListener::current();
    if (listener && status == CUDNN_STATUS_SUCCESS) {
      const std::tuple all(arguments...);
      listener->legacy_found(operation, legacy_results(std::get<10>(all), *std::get<9>(all)));
    }
    return status;
  }
};

template <Operation operation, auto Run, auto Get, auto Find>
void hook_legacy(const std::string& name) {
  hook<Run>(("cudnn" + name).c_str(), LegacyHook<Run, operation>::on_run);
  hook<Get>(("cudnnGet" + name + "Algorithm_v7").c_str(), LegacyHook<Get, operation>::on_get);
  hook<Find>(("cudnnFind" + name + "AlgorithmEx").c_str(), LegacyHook<Find, operation>::on_find);
}

std::string attach_hooks() {
  if (!hook<cudnnBackendCreateDescriptor>("cudnnBackendCreateDescriptor", on_create) ||
      !hook<cudnnBackendExecute>("cudnnBackendExecute", on_execute)) {
    return "libtorch_cuda.so has no import of cuDNN that can be redirected, as when it holds its "
           "own copy of cuDNN";
  }
  hook<cudaEventElapsedTime>("cudaEventElapsedTime", on_elapsed);
  hook<cudaEventElapsedTime>("cudaEventElapsedTime_v2", on_elapsed);  // CUDA 12.8's name for it
  hook_legacy<Operation::Forward, cudnnConvolutionForward, cudnnGetConvolutionForwardAlgorithm_v7,
              cudnnFindConvolutionForwardAlgorithmEx>("ConvolutionForward");
  hook_legacy<Operation::BackwardData, cudnnConvolutionBackwardData,
              cudnnGetConvolutionBackwardDataAlgorithm_v7,
              cudnnFindConvolutionBackwardDataAlgorithmEx>("ConvolutionBackwardData");
  hook_legacy<Operation::BackwardFilter, cudnnConvolutionBackwardFilter,
              cudnnGetConvolutionBackwardFilterAlgorithm_v7,
              cudnnFindConvolutionBackwardFilterAlgorithmEx>("ConvolutionBackwardFilter");
  return "";
}

}  // namespace

const std::string& attach_listener() {
  static const std::string& failure = *new std::string(attach_hooks());
  return failure;
}

int64_t convolutions_outside_hook() { return outside_hook; }

UnobservedCall::UnobservedCall() { ++unobserved_depth; }
UnobservedCall::~UnobservedCall() { --unobserved_depth; }
bool UnobservedCall::running() { return unobserved_depth > 0; }

}  // namespace convscope
