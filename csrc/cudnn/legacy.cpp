#include "cudnn/legacy.h"

#include <algorithm>
#include <climits>

#include "core/errors.h"

namespace convscope {
namespace {

const std::vector<std::string> kMathNames = {"DEFAULT", "TENSOR_OP", "TENSOR_OP_ALLOW_CONVERSION",
                                             "FMA"};
// Each algorithm can be listed once for each of two math types.
constexpr int kMostLegacyResults = 2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT;

// In the order of cuDNN's three enums.
const std::vector<std::string>& legacy_names(const Problem& problem) {
  static const std::vector<std::string> names[] = {
      {"IMPLICIT_GEMM", "IMPLICIT_PRECOMP_GEMM", "GEMM", "DIRECT", "FFT", "FFT_TILING", "WINOGRAD",
       "WINOGRAD_NONFUSED"},
      {"ALGO_0", "ALGO_1", "FFT", "FFT_TILING", "WINOGRAD", "WINOGRAD_NONFUSED"},
      {"ALGO_0", "ALGO_1", "FFT", "ALGO_3", "WINOGRAD", "WINOGRAD_NONFUSED", "FFT_TILING"}};
  return names[static_cast<size_t>(operation_of(problem))];
}

cudnnMathType_t plain_math(const Problem& problem) {
  return problem.forbids_tf32() ? CUDNN_FMA_MATH : CUDNN_DEFAULT_MATH;
}

// What PyTorch sets before its get and find calls.
cudnnMathType_t search_math(const Problem& problem) {
  return size_of(problem.dtype) == 2 ? CUDNN_TENSOR_OP_MATH : plain_math(problem);
}

template <class Values>
std::vector<int> narrowed(const Values& values) {
  for (int64_t value : values) {
    if (value > INT_MAX) throw Refused("the legacy API takes 32-bit sizes and strides only");
  }
  return {values.begin(), values.end()};
}

template <class T>
using Owned = std::unique_ptr<T, cudnnStatus_t (*)(T*)>;

template <class T>
Owned<T> create_owned(cudnnStatus_t (*create)(T**), cudnnStatus_t (*destroy)(T*)) {
  T* raw = nullptr;
  check(create(&raw), "legacy descriptor");
  return {raw, destroy};
}

struct LegacyDescriptors {
  LegacyDescriptors(const Problem& problem, cudnnMathType_t math) : p(problem.lifted()) {
    const int dims = static_cast<int>(p.rank) + 2;
    for (auto [tensor, role] : {std::pair(x.get(), x_role(p)), std::pair(y.get(), y_role(p))}) {
      check(cudnnSetTensorNdDescriptor(tensor, data_type(p.dtype), dims,
                                       narrowed(p.shape(role)).data(),
                                       narrowed(p.strides(role)).data()),
            "legacy tensor");
    }
    check(cudnnSetFilterNdDescriptor(w.get(), data_type(p.dtype),
                                     p.channels_last ? CUDNN_TENSOR_NHWC : CUDNN_TENSOR_NCHW, dims,
                                     narrowed(p.shape(kWeight)).data()),
          "legacy filter");
    check(cudnnSetConvolutionNdDescriptor(conv.get(), dims - 2, narrowed(p.padding).data(),
                                          narrowed(p.stride).data(), narrowed(p.dilation).data(),
                                          CUDNN_CROSS_CORRELATION, compute_type(p.dtype)),
          "legacy convolution");
    check(cudnnSetConvolutionGroupCount(conv.get(), static_cast<int>(p.groups)), "legacy groups");
    check(cudnnSetConvolutionMathType(conv.get(), math), "legacy math type");
  }

  Problem p;
  Owned<cudnnTensorStruct> x =
      create_owned(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  Owned<cudnnTensorStruct> y =
      create_owned(cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
  Owned<cudnnFilterStruct> w =
      create_owned(cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);
  Owned<cudnnConvolutionStruct> conv =
      create_owned(cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);
};

// The three operations have calls of one form: first operand, second operand, convolution, result.
template <class Algorithm, class Perf, class Get, class Find, class Size, class Run, class A,
          class B, class C>
struct LegacyCalls {
  using AlgorithmType = Algorithm;
  using PerfType = Perf;
  Get get;
  Find find;
  Size size;
  Run run;
  A first;
  B second;
  C result;
  Role first_role, second_role;
};

template <class Algorithm, class Perf, class... Parts>
auto legacy_calls(Role first, Role second, Parts... parts) {
  return LegacyCalls<Algorithm, Perf, Parts...>{parts..., first, second};
}

template <class Visitor>
auto with_calls(const LegacyDescriptors& d, Visitor visit) {
  const Role x = x_role(d.p), y = y_role(d.p);
  if (operation_of(d.p) == Operation::Forward) {
    return visit(legacy_calls<cudnnConvolutionFwdAlgo_t, cudnnConvolutionFwdAlgoPerf_t>(
        x, kWeight, cudnnGetConvolutionForwardAlgorithm_v7, cudnnFindConvolutionForwardAlgorithmEx,
        cudnnGetConvolutionForwardWorkspaceSize, cudnnConvolutionForward, d.x.get(), d.w.get(),
        d.y.get()));
  }
  if (operation_of(d.p) == Operation::BackwardData) {
    return visit(legacy_calls<cudnnConvolutionBwdDataAlgo_t, cudnnConvolutionBwdDataAlgoPerf_t>(
        kWeight, y, cudnnGetConvolutionBackwardDataAlgorithm_v7,
        cudnnFindConvolutionBackwardDataAlgorithmEx, cudnnGetConvolutionBackwardDataWorkspaceSize,
        cudnnConvolutionBackwardData, d.w.get(), d.y.get(), d.x.get()));
  }
  return visit(legacy_calls<cudnnConvolutionBwdFilterAlgo_t, cudnnConvolutionBwdFilterAlgoPerf_t>(
      x, y, cudnnGetConvolutionBackwardFilterAlgorithm_v7,
      cudnnFindConvolutionBackwardFilterAlgorithmEx, cudnnGetConvolutionBackwardFilterWorkspaceSize,
      cudnnConvolutionBackwardFilter, d.x.get(), d.y.get(), d.w.get()));
}

class LegacyRunner final : public Runner {
 public:
  LegacyRunner(cudnnHandle_t handle, const Problem& problem, LegacyChoice choice)
      : d_(problem, choice.math), algorithm_(choice.algorithm) {
    id = choice.id(problem);
    notes = choice.notes(problem);
    workspace_bytes = with_calls(d_, [&](auto c) {
      size_t bytes = 0;
      check(c.size(handle, c.first, c.second, d_.conv.get(), c.result,
                   static_cast<typename decltype(c)::AlgorithmType>(algorithm_), &bytes),
            "legacy algorithm");
      return bytes;
    });
  }

  void run(cudnnHandle_t handle, const Pointers& data, void* workspace) const override {
    with_calls(d_, [&](auto c) {
      check(c.run(handle, scale_factor(d_.p.dtype, 1), c.first, data[c.first_role], c.second,
                  data[c.second_role], d_.conv.get(),
                  static_cast<typename decltype(c)::AlgorithmType>(algorithm_), workspace,
                  workspace_bytes, scale_factor(d_.p.dtype, 0), c.result, data[d_.p.result()]),
            "execution");
    });
  }

 private:
  LegacyDescriptors d_;
  int algorithm_;
};

std::vector<LegacyResult> ask_legacy(const Problem& problem, const char* step, auto call) {
  const LegacyDescriptors d(problem, search_math(problem));
  return with_calls(d, [&](auto c) {
    typename decltype(c)::PerfType found[kMostLegacyResults];
    int count = 0;
    check(call(c, d.conv.get(), &count, found), step);
    // cuDNN may answer with its default math type, which brings TF32 back. PyTorch overrides it.
    for (int i = 0; i < count && problem.forbids_tf32(); ++i) found[i].mathType = CUDNN_FMA_MATH;
    return legacy_results(found, count);
  });
}

}  // namespace

LegacyChoice LegacyChoice::named(const Problem& problem, const AlgorithmId& id) {
  const auto& names = legacy_names(problem);
  const auto found = std::ranges::find(names, id.legacy_name);
  if (found == names.end()) {
    std::string message = "this pass has no legacy algorithm " + id.legacy_name + "; it has";
    for (const std::string& known : names) message += " " + known;
    throw Refused(message);
  }
  LegacyChoice choice{static_cast<int>(found - names.begin()), plain_math(problem)};
  if (!id.legacy_math.empty()) {
    const auto math = std::ranges::find(kMathNames, id.legacy_math);
    if (math == kMathNames.end()) throw Refused("unknown math type " + id.legacy_math);
    choice.math = static_cast<cudnnMathType_t>(math - kMathNames.begin());
  }
  return choice;
}

std::vector<LegacyChoice> LegacyChoice::all(const Problem& problem) {
  std::vector<LegacyChoice> choices;
  for (size_t i = 0; i < legacy_names(problem).size(); ++i) {
    choices.push_back({static_cast<int>(i), plain_math(problem)});
  }
  return choices;
}

// IMPLICIT_PRECOMP_GEMM and ALGO_1 both stand second in their enums.
LegacyChoice LegacyChoice::usual(const Problem& problem) { return {1, search_math(problem)}; }

AlgorithmId LegacyChoice::id(const Problem& problem) const {
  return AlgorithmId::of_legacy(legacy_names(problem).at(algorithm),
                                math == plain_math(problem) ? "" : kMathNames.at(math));
}

Notes LegacyChoice::notes(const Problem& problem) const {
  const std::string& name = legacy_names(problem).at(algorithm);
  const bool single = problem.dtype == DType::Float32;
  Notes result = 0;
  if (name.rfind("FFT", 0) == 0) result |= kFft;
  if (name.rfind("WINOGRAD", 0) == 0) result |= kWinograd;
  if (name == "ALGO_0" || name == "ALGO_3") result |= kNondeterministic;
  if (math == CUDNN_TENSOR_OP_MATH || math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) {
    result |= kTensorCore;
  }
  if (single && math == CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION) result |= kDownConverts;
  // The default math type permits TF32.
  if (problem.forbids_tf32() && math != CUDNN_FMA_MATH) result |= kTensorCore;
  return result;
}

std::vector<LegacyResult> legacy_get(cudnnHandle_t handle, const Problem& problem) {
  return ask_legacy(problem, "legacy get", [&](auto c, auto conv, int* count, auto* found) {
    return c.get(handle, c.first, c.second, conv, c.result, kMostLegacyResults, count, found);
  });
}

std::vector<LegacyResult> legacy_find(cudnnHandle_t handle, const Problem& problem,
                                      const Pointers& data, void* workspace, size_t bytes) {
  return ask_legacy(problem, "legacy find", [&](auto c, auto conv, int* count, auto* found) {
    return c.find(handle, c.first, data[c.first_role], c.second, data[c.second_role], conv,
                  c.result, data[problem.result()], kMostLegacyResults, count, found, workspace,
                  bytes);
  });
}

std::unique_ptr<Runner> make_legacy_runner(cudnnHandle_t handle, const Problem& problem,
                                           LegacyChoice choice) {
  return std::make_unique<LegacyRunner>(handle, problem, choice);
}

}  // namespace convscope
