#include "seam/visit.h"

#include "algorithms/native.h"
#include "aten/device.h"
#include "aten/label.h"
#include "record/observer.h"
#include "record/tap.h"

namespace convscope {
namespace {

// For a pass that the tap did not hear.
Outcome unheard_outcome(const Call& call) {
  Outcome outcome;
  outcome.backend = name_of(call.backend);
  if (call.uses_cudnn()) {
    outcome.reason = attach_tap().empty() ? "no call to cuDNN was seen" : attach_tap();
  } else if (call.device >= 0 && call.backend != Backend::Empty) {
    outcome.algorithm = kNative;
  }
  return outcome;
}

}  // namespace

Visit::Visit(const OpenBlocks& blocks, const Origin& origin, bool benchmark, const StepClue& clue)
    : blocks_(blocks), origin_(origin), benchmark_(benchmark), clue_(clue) {
  for (Forced& pass : left_to_pytorch_) pass.chosen = nullptr;
  for (const auto& recorder : blocks.recorders) {
    if (!recorder->options.nvtx) continue;
    const std::string* name = name_in(recorder->options.names, origin.layer.get());
    label_ = name ? *name : "";
  }
}

at::Tensor Visit::try_forced(const Call& call, const at::Tensor& input, const at::Tensor& weight,
                             const at::Tensor& grad_output) {
  const auto decision = decide(origin_, call);
  if (!decision) return {};
  Forced& left = left_to_pytorch_[static_cast<size_t>(call.problem.pass)];
  if (decision->selector == kNative && !call.uses_cudnn() && decision->inner_bans == 0) {
    left.chosen = decision->chosen;  // PyTorch is about to do just that
    return {};
  }
  Forced forced = run_decision(*decision, origin_, call, {input, weight, grad_output}, label_);
  if (!forced.result.defined()) {
    left = std::move(forced);
    return {};
  }
  if (!blocks_.recorders.empty()) {
    Outcome outcome;
    outcome.backend = forced.algorithm->backend;
    outcome.algorithm = forced.algorithm->id;
    outcome.notes = forced.algorithm->notes;
    outcome.workspace_bytes = forced.algorithm->workspace_bytes;
    outcome.chosen = forced.chosen;
    record(call, outcome);
  }
  return std::move(forced.result);
}

void Visit::run_stock(const std::vector<Call>& calls, c10::function_ref<void()> stock) {
  if (blocks_.recorders.empty() || calls.empty()) return stock();
  Observer observer(calls);
  observer.label = label_;
  for (const auto& recorder : blocks_.recorders) {
    observer.wants_cudnn_json |= recorder->options.keep_cudnn_json;
  }
  {
    std::optional<ProfilerLabel> range;
    if (label_ && !calls.front().uses_cudnn()) {
      // One native call makes both gradients, so its label names the second too.
      range.emplace(*label_, calls.front().problem,
                    (calls.size() > 1 ? "backward_filter " : "") + std::string(kNative));
    }
    stock();
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    const Outcome& heard = observer.conclude(i);
    const Forced& left = left_to_pytorch_[static_cast<size_t>(calls[i].problem.pass)];
    if (!heard.backend.empty() && !left.chosen) {
      record(calls[i], heard);
      continue;
    }
    Outcome outcome = heard.backend.empty() ? unheard_outcome(calls[i]) : heard;
    if (left.chosen) {
      outcome.plan = 0;
      outcome.chosen = left.chosen;
      outcome.reason = left.reason;
      if (left.reason.empty()) outcome.algorithm = kNative;
    }
    record(calls[i], outcome);
  }
}

void Visit::count_unrecordable(const at::Tensor& input) {
  for (const auto& recorder : blocks_.recorders) {
    recorder->count_skipped(at::isFloatingType(input.scalar_type())
                                ? "had a zero-sized filter or image"
                                : std::string("had type ") + toString(input.scalar_type()));
  }
}

void Visit::record(const Call& call, const Outcome& outcome) {
  const Event event{call.problem, origin_.layer.get(), call.device,
                    outcome,      benchmark_,          is_capturing(call.device),
                    clue_,        call.copied,         call.serial};
  for (const auto& recorder : blocks_.recorders) recorder->add(event);
}

}  // namespace convscope
