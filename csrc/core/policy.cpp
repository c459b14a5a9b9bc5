#include "core/policy.h"

#include <cstdlib>

namespace convscope {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

bool in_legacy_mode() { return variable("TORCH_CUDNN_V8_API_DISABLED") == "1"; }

// PyTorch keeps depthwise convolutions for its own kernel, but for those where it has found cuDNN
// to be quicker, and those that its kernel cannot index.
bool depthwise_goes_to_cudnn(const Problem& problem) {
  const Problem p = problem.lifted();
  if (p.channels_last || std::max(p.elements(kInput), p.elements(kWeight)) >= INT32_MAX)
    return true;
  const int64_t batch = p.input[0], channels = p.input[1], height = p.input[2], width = p.input[3];
  const int64_t taps = p.weight[3], stride = p.stride[1];
  if (p.dtype != DType::Float16 || p.rank != 2 || channels < 32 ||
      p.dilation != Problem().dilation || (p.stride[0] != stride && height != 1)) {
    return false;
  }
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

std::string predicted_backend(const Problem& problem) {
  if (!problem.is_depthwise() || depthwise_goes_to_cudnn(problem)) return "cudnn";
  return problem.rank == 3 ? "cuda_depthwise3d" : "cuda_depthwise2d";
}

Policy::Policy(const Problem& problem, int architecture)
    : problem_(problem),
      architecture_(architecture),
      errata_(Versions::of_this_build(), variable("CUDNN_ERRATA_JSON_FILE")),
      mode_b_(variable("TORCH_CUDNN_USE_HEURISTIC_MODE_B") == "1") {}

std::string Policy::prohibition(const AlgorithmId& id, Notes notes) const {
  // A route's engine runs another problem, and answers to that one's policy.
  if (id.is_cudnn() && id.kind == AlgorithmId::Kind::Engine &&
      errata_.bans(problem_, architecture_, id.choice)) {
    return "PyTorch bans this engine here";
  }
  return broken_setting(problem_, notes);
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

void Policy::assess(Candidate& candidate, bool pytorch_uses_cudnn) const {
  candidate.reason = exclusion(candidate.id, candidate.notes);
  candidate.allowed = candidate.reason.empty();
  if (candidate.allowed) candidate.reason = why_not_picked(candidate, pytorch_uses_cudnn);
  if (!candidate.reason.empty()) return;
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
