#include "cudnn/policy.h"

#include <cstdlib>

namespace convscope {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool in_legacy_mode() { return variable("TORCH_CUDNN_V8_API_DISABLED") == "1"; }

bool exceeds_32_bit_indexing(const Problem& p) {
  return std::max(p.elements(kInput), p.elements(kWeight)) >= INT32_MAX;
}

// PyTorch keeps these from cuDNN altogether, from 2.9.
bool is_faulty_depthwise(const Problem& p, const Versions& versions) {
  return p.is_depthwise() && p.channels_last && exceeds_32_bit_indexing(p) &&
         versions.loaded_cudnn > 91000 && versions.loaded_cudnn < 91500;
}

// No torch bans this one. With cuDNN 9.19 on sm_90, the filter gradient of a 1x1 layer on
// 1x16x11701x11701 is off by 140%. Nothing shows that other versions or types are spared.
bool is_wrong_past_32_bits(const Problem& p, const AlgorithmId& id) {
  return id.kind == AlgorithmId::Kind::Engine && id.choice.engine == 70 &&
         operation_of(p) == Operation::BackwardFilter &&
         std::max(p.elements(kInput), p.elements(kOutput)) > INT32_MAX;
}

// torch 2.9 has no ban on the faulty 3-D engine, and does without cuDNN where it might be picked.
bool skips_cudnn_for_volume(const Problem& p, const Versions& versions) {
  return versions.torch == 209 && versions.loaded_cudnn >= 90800 && versions.loaded_cudnn < 91500 &&
         p.rank == 3 && !p.channels_last && size_of(p.dtype) == 2 &&
         p.weight[2] * p.weight[3] * p.weight[4] > 1;
}

// Up to 2.9, PyTorch's matrix products raise under use_deterministic_algorithms without this.
bool cublas_may_raise(const Problem& problem, const Versions& versions) {
  const std::string workspace = variable("CUBLAS_WORKSPACE_CONFIG");
  return versions.torch < 210 && problem.deterministic && workspace != ":4096:8" &&
         workspace != ":16:8";
}

bool uses_cublas(const Candidate& candidate, const Problem& problem) {
  const AlgorithmId& id = candidate.id;
  if (id.kind == AlgorithmId::Kind::Native) return !id.is_native() || !problem.is_depthwise();
  return candidate.uses_cublas;
}

// PyTorch keeps depthwise convolutions for its own kernel, but for those where it has found cuDNN
// to be quicker, and those that its kernel cannot index.
bool depthwise_goes_to_cudnn(const Problem& problem) {
  const Problem p = problem.lifted();
  if (p.channels_last || exceeds_32_bit_indexing(p)) return true;
  if (!reads_depthwise_flag(p)) return false;
  const int64_t batch = p.input[0], channels = p.input[1], height = p.input[2], width = p.input[3];
  const int64_t taps = p.weight[3], stride = p.stride[1];
  if (height == 1 && stride == 1) return true;
  if (p.weight[2] != taps || (taps != 1 && taps != 3 && taps != 5) || width < 7) return false;
  if (stride != 2) return stride == 1;
  if (taps == 1) return batch == 1 ? width <= 28 : batch <= 16 && channels >= 128 && width == 7;
  return batch == 1 || channels >= (width >= 28 ? 256 : 512);
}

}  // namespace

std::string broken_setting(const Problem& problem, Notes notes) {
  if (problem.deterministic && (notes & kNondeterministic)) {
    return "it is nondeterministic, and determinism is on";
  }
  if (problem.forbids_tf32() && (notes & (kTensorCore | kDownConverts))) {
    return "it uses tensor cores, and TF32 is off";
  }
  return "";
}

std::string outside_chosen_api(const AlgorithmId& id) {
  const bool outside = id.kind == AlgorithmId::Kind::Engine && in_legacy_mode();
  return outside ? "TORCH_CUDNN_V8_API_DISABLED rules out the graph API's engines" : "";
}

bool reads_depthwise_flag(const Problem& problem) {
  const Problem p = problem.lifted();
  return p.is_depthwise() && !p.channels_last && !exceeds_32_bit_indexing(p) &&
         p.dtype == DType::Float16 && p.rank == 2 && p.input[1] >= 32 &&
         p.dilation == Problem().dilation && (p.stride[0] == p.stride[1] || p.input[2] == 1);
}

std::string predicted_backend(const Problem& problem, int architecture, const Versions& versions) {
  if (problem.is_depthwise()) {
    const bool avoided = versions.torch >= 209 && is_faulty_depthwise(problem, versions);
    if (!avoided && depthwise_goes_to_cudnn(problem)) return "cudnn";
    return problem.rank == 3 ? "cuda_depthwise3d" : "cuda_depthwise2d";
  }
  const bool lacks_type =
      problem.dtype == DType::BFloat16 && (architecture < 80 || in_legacy_mode());
  if (!lacks_type && !skips_cudnn_for_volume(problem, versions)) return "cudnn";
  if (problem.rank == 3) return problem.transposed ? "slow_transpose3d" : "slow_dilated3d";
  if (problem.transposed) return "slow_transpose2d";
  return problem.dilation == Problem().dilation ? "slow2d" : "slow_dilated2d";
}

Policy::Policy(const Problem& problem, int architecture, const Versions& versions)
    : problem_(problem),
      architecture_(architecture),
      versions_(versions),
      errata_(versions, variable("CUDNN_ERRATA_JSON_FILE")),
      mode_b_(variable("TORCH_CUDNN_USE_HEURISTIC_MODE_B") == "1") {}

Policy::Ban Policy::ban_on(const AlgorithmId& id) const {
  // A route's engine runs another problem, and answers to that one's policy.
  if (!id.is_cudnn()) return Ban::None;
  if (is_faulty_depthwise(problem_, versions_)) {
    return versions_.torch >= 209 ? Ban::WholeProblem : Ban::OfLaterTorch;
  }
  if (is_wrong_past_32_bits(problem_, id)) return Ban::OurOwn;
  if (id.kind != AlgorithmId::Kind::Engine || !errata_.bans(problem_, architecture_, id.choice)) {
    return Ban::None;
  }
  return errata_.this_torch_bans(problem_, architecture_, id.choice) ? Ban::Engine
                                                                     : Ban::OfLaterTorch;
}

std::string Policy::prohibition(const AlgorithmId& id, Notes notes) const {
  switch (ban_on(id)) {
    case Ban::Engine:
      return "PyTorch bans this engine here";
    case Ban::WholeProblem:
      return "PyTorch bans this cuDNN version for so large a channels-last depthwise layer";
    case Ban::OfLaterTorch:
      return "banned as faulty by later PyTorch versions, and so by convscope";
    case Ban::OurOwn:
      return "known to be wrong past 2^31 elements, and so banned by convscope";
    default:
      return broken_setting(problem_, notes);
  }
}

std::string Policy::exclusion(const AlgorithmId& id, Notes notes) const {
  if (std::string reason = prohibition(id, notes); !reason.empty()) return reason;
  return notes & kDownConverts ? "it down-converts its inputs" : outside_chosen_api(id);
}

std::vector<List> Policy::heuristic_order() const {
  if (in_legacy_mode()) return {List::Legacy};
  return {mode_b_ ? List::B : List::A, List::Fallback};
}

std::string Policy::why_not_picked(const Candidate& candidate, bool pytorch_uses_cudnn) const {
  if (!candidate.refusal.empty()) return "cuDNN refuses it";
  if (!candidate.id.is_cudnn()) {
    return candidate.id.is_native() && !pytorch_uses_cudnn ? "" : "not PyTorch's route";
  }
  if (!pytorch_uses_cudnn) return "it skips cuDNN here";
  if (candidate.ranks.contains(List::Legacy) && !in_legacy_mode()) return "legacy API";
  const bool only_in_b = candidate.ranks.size() == 1 && candidate.ranks.contains(List::B);
  return only_in_b && !mode_b_ ? "only list B has it" : "";
}

// This torch may still pick what only its successors or we ban, and a prediction must say so.
bool Policy::pytorch_would_try(const Candidate& candidate, bool pytorch_uses_cudnn) const {
  const Ban ban = ban_on(candidate.id);
  if (ban != Ban::OfLaterTorch && ban != Ban::OurOwn) return candidate.reason.empty();
  return broken_setting(problem_, candidate.notes).empty() && !(candidate.notes & kDownConverts) &&
         why_not_picked(candidate, pytorch_uses_cudnn).empty();
}

void Policy::assess(Candidate& candidate, bool pytorch_uses_cudnn) const {
  candidate.reason = exclusion(candidate.id, candidate.notes);
  // A problem does not tell the two determinism flags apart, so the stricter is assumed. A job
  // whose own backend multiplies matrices has shown that it can.
  const bool job_has_cublas = !pytorch_uses_cudnn && !problem_.is_depthwise();
  if (candidate.reason.empty() && architecture_ && !job_has_cublas &&
      uses_cublas(candidate, problem_) && cublas_may_raise(problem_, versions_)) {
    candidate.reason =
        "under determinism, this torch's cuBLAS needs CUBLAS_WORKSPACE_CONFIG=:4096:8";
  }
  candidate.allowed = candidate.reason.empty();
  if (candidate.allowed) candidate.reason = why_not_picked(candidate, pytorch_uses_cudnn);
  if (!pytorch_would_try(candidate, pytorch_uses_cudnn)) return;
  if (candidate.id.is_native()) candidate.turn = 0;
  constexpr int kLongestList = 1 << 16;
  int turns_before = 0;
  for (List list : heuristic_order()) {
    if (!candidate.turn && candidate.ranks.contains(list)) {
      candidate.turn = turns_before + candidate.ranks.at(list);
    }
    turns_before += kLongestList;
  }
}

}  // namespace convscope
