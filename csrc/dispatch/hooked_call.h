// One call passing through the hook: its passes are forced or left to PyTorch, and recorded.
#pragma once

#include "aten/label.h"
#include "dispatch/blocks.h"
#include "dispatch/capture.h"
#include "dispatch/checking.h"
#include "force/forcing.h"

namespace convscope {

// Shows a call to the step hooks before it runs. True if one was told that a step begins, after
// which other blocks may be open.
bool tell_step_hooks(const OpenBlocks& blocks, const CallContext& context, const StepHint& hint,
                     const at::Tensor& input);

class HookedCall {
 public:
  HookedCall(const OpenBlocks& blocks, const CallContext& context, bool benchmark,
             const StepHint& hint);

  // Undefined if PyTorch is to run this pass.
  at::Tensor try_forced(const Call& call, const Tensors& operands);
  // Runs PyTorch's own call, which covers these passes, and records what it picked.
  void run_stock(const std::vector<Call>& calls, c10::function_ref<void()> stock);
  void count_unrecordable(const at::Tensor& input);

  bool has_checks() const { return !checks_.empty(); }
  void check(const CallTensors& tensors);  // last of all

 private:
  void record(const Call& call, const Outcome& outcome);

  const OpenBlocks& blocks_;
  const CallContext& context_;
  CallFacts facts_;
  std::optional<std::string> label_;
  std::unique_ptr<TraceMark> call_mark_;
  std::unique_ptr<CallCapture> capture_;
  // By pass, where a rule had a say and yet PyTorch is to run it.
  std::array<std::shared_ptr<const Outcome>, 3> left_to_pytorch_;
  std::vector<DueCheck> checks_;
};

}  // namespace convscope
