// Runs the one cuDNN algorithm that problem.h names, checks it against double, and times it.
// Exits with 0 if it is right, 1 if it is wrong, and 2 if it could not run.
#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>

#include "reference.h"

#define CHECK(call) check(call, #call)

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  std::printf("%s failed: %s\n", call, cudaGetErrorString(status));
  std::exit(2);
}

void check(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char reason[1024] = "";
  cudnnGetLastErrorString(reason, sizeof reason);
  std::printf("%s failed: %s %s\n", call, cudnnGetErrorString(status), reason);
  std::exit(2);
}

constexpr cudnnDataType_t kComputeType = kType == CUDNN_DATA_DOUBLE ? kType : CUDNN_DATA_FLOAT;
constexpr float kFloats[] = {0, 1};
constexpr double kDoubles[] = {0, 1};
const void* const kZero = kType == CUDNN_DATA_DOUBLE ? (const void*)&kDoubles[0] : &kFloats[0];
const void* const kOne = kType == CUDNN_DATA_DOUBLE ? (const void*)&kDoubles[1] : &kFloats[1];

struct Algorithm {
  size_t workspace_bytes;
  std::function<void(void** data, void* workspace)> run;  // x, w and y
};

#ifdef LEGACY_ALGORITHM

template <class Values>
std::vector<int> ints(const Values& values) {
  return {values.begin(), values.end()};
}

Algorithm make_algorithm(cudnnHandle_t handle) {
  cudnnTensorDescriptor_t x, y;
  for (const auto& [tensor, role] : {std::pair(&x, kX), std::pair(&y, kY)}) {
    CHECK(cudnnCreateTensorDescriptor(tensor));
    CHECK(cudnnSetTensorNdDescriptor(*tensor, kType, kSpatialDims + 2, ints(kShapes[role]).data(),
                                     ints(strides(role)).data()));
  }
  cudnnFilterDescriptor_t w;
  CHECK(cudnnCreateFilterDescriptor(&w));
  CHECK(cudnnSetFilterNdDescriptor(w, kType, kChannelsLast ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW,
                                   kSpatialDims + 2, ints(kShapeW).data()));
  cudnnConvolutionDescriptor_t conv;
  CHECK(cudnnCreateConvolutionDescriptor(&conv));
  CHECK(cudnnSetConvolutionNdDescriptor(conv, kSpatialDims, ints(kPadding).data(),
                                        ints(kStride).data(), ints(kDilation).data(),
                                        CUDNN_CROSS_CORRELATION, kComputeType));
  CHECK(cudnnSetConvolutionGroupCount(conv, kShapeX[1] / kShapeW[1]));
  CHECK(cudnnSetConvolutionMathType(conv, kMathType));

  // The three operations have calls of one form: two operands, the convolution, the result.
  const auto make = [=](auto get_size, auto convolve, auto algorithm, auto a, Role role_a, auto b,
                        Role role_b, auto result) {
    size_t bytes = 0;
    CHECK(get_size(handle, a, b, conv, result, algorithm, &bytes));
    return Algorithm{bytes, [=](void** data, void* workspace) {
                       CHECK(convolve(handle, kOne, a, data[role_a], b, data[role_b], conv,
                                      algorithm, workspace, bytes, kZero, result, data[kResult]));
                     }};
  };
  if (kResult == kY) {
    return make(cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionForward,
                cudnnConvolutionFwdAlgo_t(LEGACY_ALGORITHM), x, kX, w, kW, y);
  }
  if (kResult == kX) {
    return make(cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnConvolutionBackwardData,
                cudnnConvolutionBwdDataAlgo_t(LEGACY_ALGORITHM), w, kW, y, kY, x);
  }
  return make(cudnnGetConvolutionBackwardFilterWorkspaceSize, cudnnConvolutionBackwardFilter,
              cudnnConvolutionBwdFilterAlgo_t(LEGACY_ALGORITHM), x, kX, y, kY, w);
}

#else

using Descriptor = cudnnBackendDescriptor_t;
constexpr int64_t kIds[] = {'x', 'w', 'y'};

#define SET(descriptor, name, type, count, values) \
  CHECK(cudnnBackendSetAttribute(descriptor, name, CUDNN_TYPE_##type, count, values))

Descriptor create(cudnnBackendDescriptorType_t type) {
  Descriptor descriptor;
  CHECK(cudnnBackendCreateDescriptor(type, &descriptor));
  return descriptor;
}

template <class T>
T get(Descriptor from, cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type) {
  T value{};
  int64_t count;
  CHECK(cudnnBackendGetAttribute(from, name, type, 1, &count, &value));
  return value;
}

std::vector<Descriptor> children(Descriptor from, cudnnBackendAttributeName_t name,
                                 cudnnBackendDescriptorType_t type, int64_t most) {
  std::vector<Descriptor> found(most);
  for (Descriptor& child : found) child = create(type);
  int64_t count = 0;
  CHECK(cudnnBackendGetAttribute(from, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, &count,
                                 found.data()));
  found.resize(std::min(count, most));
  return found;
}

Descriptor make_tensor(Role role) {
  const Descriptor tensor = create(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  SET(tensor, CUDNN_ATTR_TENSOR_DATA_TYPE, DATA_TYPE, 1, &kType);
  SET(tensor, CUDNN_ATTR_TENSOR_DIMENSIONS, INT64, kSpatialDims + 2, kShapes[role].data());
  SET(tensor, CUDNN_ATTR_TENSOR_STRIDES, INT64, kSpatialDims + 2, strides(role).data());
  SET(tensor, CUDNN_ATTR_TENSOR_UNIQUE_ID, INT64, 1, &kIds[role]);
  SET(tensor, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, INT64, 1, &kAlignments[role]);
  CHECK(cudnnBackendFinalize(tensor));
  return tensor;
}

Descriptor make_graph(cudnnHandle_t handle) {
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  const Descriptor conv = create(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  SET(conv, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, DATA_TYPE, 1, &kComputeType);
  SET(conv, CUDNN_ATTR_CONVOLUTION_CONV_MODE, CONVOLUTION_MODE, 1, &mode);
  SET(conv, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, INT64, 1, &kSpatialDims);
  SET(conv, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, INT64, kSpatialDims, kPadding.data());
  SET(conv, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, INT64, kSpatialDims, kPadding.data());
  SET(conv, CUDNN_ATTR_CONVOLUTION_DILATIONS, INT64, kSpatialDims, kDilation.data());
  SET(conv, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, INT64, kSpatialDims, kStride.data());
  CHECK(cudnnBackendFinalize(conv));

  const Descriptor operation = create(kOperationType);
  const Descriptor parts[] = {make_tensor(kX), make_tensor(kW), make_tensor(kY), conv};
  for (int i = 0; i < 4; ++i) SET(operation, kAttributes[i], BACKEND_DESCRIPTOR, 1, &parts[i]);
  const auto scalar = kType == CUDNN_DATA_DOUBLE ? CUDNN_TYPE_DOUBLE : CUDNN_TYPE_FLOAT;
  CHECK(cudnnBackendSetAttribute(operation, kAttributes[4], scalar, 1, kOne));
  CHECK(cudnnBackendSetAttribute(operation, kAttributes[5], scalar, 1, kZero));
  CHECK(cudnnBackendFinalize(operation));

  const Descriptor graph = create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
  SET(graph, CUDNN_ATTR_OPERATIONGRAPH_OPS, BACKEND_DESCRIPTOR, 1, &operation);
  SET(graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, HANDLE, 1, &handle);
  CHECK(cudnnBackendFinalize(graph));
  return graph;
}

bool is_wanted(Descriptor config) {
  const Descriptor engine =
      children(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  if (get<int64_t>(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, CUDNN_TYPE_INT64) != kEngine) {
    return false;
  }
  std::map<int, int64_t> knobs;
  for (const Descriptor knob : children(config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                        CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR, 64)) {
    knobs[get<int>(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE)] =
        get<int64_t>(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, CUDNN_TYPE_INT64);
  }
  return knobs == kKnobs;
}

// The heuristics' own, if they have it: some of their knob values are refused when set by hand.
Descriptor make_config(Descriptor graph) {
  const std::pair<cudnnBackendHeurMode_t, const char*> modes[] = {
      {CUDNN_HEUR_MODE_A, "A"}, {CUDNN_HEUR_MODE_FALLBACK, "FALLBACK"}, {CUDNN_HEUR_MODE_B, "B"}};
  for (const auto& [mode, name] : modes) {
    const Descriptor query = create(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    SET(query, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, BACKEND_DESCRIPTOR, 1, &graph);
    SET(query, CUDNN_ATTR_ENGINEHEUR_MODE, HEUR_MODE, 1, &mode);
    int64_t count = 0, place = 0;
    if (cudnnBackendFinalize(query) != CUDNN_STATUS_SUCCESS ||
        cudnnBackendGetAttribute(query, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                 CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, &count,
                                 nullptr) != CUDNN_STATUS_SUCCESS ||
        count == 0) {
      continue;
    }
    for (const Descriptor config : children(query, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                            CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
      ++place;
      if (!is_wanted(config)) continue;
      std::printf("heuristic mode %s lists it in place %ld\n", name, place);
      return config;
    }
  }
  std::puts("no heuristic lists it, so its engine and knobs are set by hand");
  const Descriptor engine = create(CUDNN_BACKEND_ENGINE_DESCRIPTOR);
  SET(engine, CUDNN_ATTR_ENGINE_OPERATION_GRAPH, BACKEND_DESCRIPTOR, 1, &graph);
  SET(engine, CUDNN_ATTR_ENGINE_GLOBAL_INDEX, INT64, 1, &kEngine);
  CHECK(cudnnBackendFinalize(engine));
  std::vector<Descriptor> knobs;
  for (const auto& [type, value] : kKnobs) {
    const Descriptor knob = knobs.emplace_back(create(CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR));
    SET(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, KNOB_TYPE, 1, &type);
    SET(knob, CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE, INT64, 1, &value);
    CHECK(cudnnBackendFinalize(knob));
  }
  const Descriptor config = create(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR);
  SET(config, CUDNN_ATTR_ENGINECFG_ENGINE, BACKEND_DESCRIPTOR, 1, &engine);
  if (!knobs.empty()) {
    SET(config, CUDNN_ATTR_ENGINECFG_KNOB_CHOICES, BACKEND_DESCRIPTOR, knobs.size(), knobs.data());
  }
  CHECK(cudnnBackendFinalize(config));
  return config;
}

Algorithm make_algorithm(cudnnHandle_t handle) {
  const Descriptor config = make_config(make_graph(handle));
  const Descriptor plan = create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
  SET(plan, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, BACKEND_DESCRIPTOR, 1, &config);
  SET(plan, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, HANDLE, 1, &handle);
  CHECK(cudnnBackendFinalize(plan));
  return {get<size_t>(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64),
          [=](void** data, void* workspace) {
            const Descriptor pack = create(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
            SET(pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, VOID_PTR, 3, data);
            SET(pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, INT64, 3, kIds);
            SET(pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, VOID_PTR, 1, &workspace);
            CHECK(cudnnBackendFinalize(pack));
            CHECK(cudnnBackendExecute(handle, plan, pack));
            CHECK(cudnnBackendDestroyDescriptor(pack));
          }};
}

#endif

// Device memory with exactly this alignment, between guard bytes.
class Buffer {
 public:
  Buffer(size_t bytes, size_t alignment) : bytes_(bytes), lead_(kGuard + alignment % 32) {
    CHECK(cudaMalloc(reinterpret_cast<void**>(&block_), lead_ + bytes + kGuard));
    CHECK(cudaMemset(block_, kMark, lead_ + bytes + kGuard));
  }

  char* data() const { return block_ + lead_; }
  void fill_with_nan() const { CHECK(cudaMemset(data(), 0xFF, bytes_)); }

  bool guards_held() const {
    std::vector<char> seen(2 * kGuard);
    CHECK(cudaMemcpy(seen.data(), data() - kGuard, kGuard, cudaMemcpyDeviceToHost));
    CHECK(cudaMemcpy(seen.data() + kGuard, data() + bytes_, kGuard, cudaMemcpyDeviceToHost));
    return seen == std::vector<char>(2 * kGuard, kMark);
  }

 private:
  static constexpr size_t kGuard = 4096;
  static constexpr char kMark = 0x5A;

  size_t bytes_, lead_;
  char* block_;
};

void upload(Data data, Role role, char* target) {
  constexpr int64_t kPiece = 1 << 22;
  std::vector<char> piece(kPiece * kItemBytes);
  for (int64_t first = 0; first < elements(role); first += kPiece) {
    const int64_t count = std::min(kPiece, elements(role) - first);
    for (int64_t i = 0; i < count; ++i)
      encode(value(data, role, first + i), &piece[i * kItemBytes]);
    CHECK(cudaMemcpy(target + first * kItemBytes, piece.data(), count * kItemBytes,
                     cudaMemcpyHostToDevice));
  }
}

bool is_right(Data data, const char* name, const char* result) {
  double misses = 0, truths = 0, worst = 0, worst_seen = 0, worst_truth = 0;
  int64_t worst_offset = 0, lost = 0;
  const std::vector<int64_t> offsets = sample_offsets();
  for (const int64_t offset : offsets) {
    char item[kItemBytes];
    CHECK(cudaMemcpy(item, result + offset * kItemBytes, kItemBytes, cudaMemcpyDeviceToHost));
    const double seen = decode(item), truth = expected(data, offset);
    if (data == Data::Infinite) {
      lost += std::isinf(truth) && std::isfinite(seen);
      continue;
    }
    const double miss = std::isnan(seen) ? INFINITY : std::abs(seen - truth);
    misses += miss * miss;
    truths += truth * truth;
    if (miss > worst) worst = miss, worst_offset = offset, worst_seen = seen, worst_truth = truth;
  }
  if (data == Data::Infinite) {
    std::printf("%s: %ld of %zu results became finite%s\n", name, lost, offsets.size(),
                lost ? ": IT LOSES INF" : "");
    return true;  // several engines do, so the verdict is kept for finite numbers
  }
  const double error = misses ? std::sqrt(misses / truths) : 0;
  std::printf("%s: relative L2 error %.3g in %zu results (limit %g)", name, error, offsets.size(),
              kErrorLimit);
  if (error <= kErrorLimit) return std::puts(""), true;
  std::printf(": WRONG. At offset %ld it gave %g for %g\n", worst_offset, worst_seen, worst_truth);
  return false;
}

float mean_microseconds(const std::function<void()>& launch) {
  constexpr int kLaunches = 20;
  cudaEvent_t start, end;
  CHECK(cudaEventCreate(&start));
  CHECK(cudaEventCreate(&end));
  launch();
  CHECK(cudaEventRecord(start));
  for (int i = 0; i < kLaunches; ++i) launch();
  CHECK(cudaEventRecord(end));
  CHECK(cudaEventSynchronize(end));
  float milliseconds;
  CHECK(cudaEventElapsedTime(&milliseconds, start, end));
  return 1000 * milliseconds / kLaunches;
}

int main() {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // the algorithm may crash the process
  std::puts(kTitle);
  cudaDeviceProp gpu;
  int runtime, driver;
  CHECK(cudaGetDeviceProperties(&gpu, 0));
  CHECK(cudaRuntimeGetVersion(&runtime));
  CHECK(cudaDriverGetVersion(&driver));
  std::printf("%s (sm_%d%d), cuDNN %zu, CUDA runtime %d, driver %d\n", gpu.name, gpu.major,
              gpu.minor, cudnnGetVersion(), runtime, driver);
  if (kSeenWithCudnn && cudnnGetVersion() != kSeenWithCudnn) {
    std::printf("it was seen with cuDNN %zu, where engines may have other numbers\n",
                kSeenWithCudnn);
  }

  cudnnHandle_t handle;
  CHECK(cudnnCreate(&handle));
  const Algorithm algorithm = make_algorithm(handle);
  std::vector<Buffer> buffers;
  for (const Role role : {kX, kW, kY}) {
    buffers.emplace_back(elements(role) * kItemBytes, kAlignments[role]);
  }
  const Buffer& workspace = buffers.emplace_back(algorithm.workspace_bytes, 32);
  void* data[] = {buffers[kX].data(), buffers[kW].data(), buffers[kY].data()};
  const auto launch = [&] { algorithm.run(data, workspace.data()); };

  bool right = true;
  for (const auto& [kind, name] :
       {std::pair(Data::Infinite, "-Inf operand"), std::pair(Data::Positive, "positive operands"),
        std::pair(Data::Noise, "random operands")}) {
    for (const Role role : {kX, kW, kY}) {
      if (role != kResult) upload(kind, role, buffers[role].data());
    }
    buffers[kResult].fill_with_nan();
    workspace.fill_with_nan();
    launch();
    CHECK(cudaDeviceSynchronize());
    right &= is_right(kind, name, buffers[kResult].data());
  }
  if (!std::all_of(buffers.begin(), buffers.end(), std::mem_fn(&Buffer::guards_held))) {
    std::puts("it wrote outside its memory: WRONG");
    right = false;
  }
  std::printf("%.1f us a launch, back to back; %zu bytes of workspace\n%s\n",
              mean_microseconds(launch), algorithm.workspace_bytes, right ? "RIGHT" : "WRONG");
  return right ? 0 : 1;
}
