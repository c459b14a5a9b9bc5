// One call passing through the seam: its passes are forced or left to PyTorch, and recorded.
#pragma once

#include "aten/label.h"
#include "force/forcing.h"
#include "dispatch/blocks.h"
#include "dispatch/checking.h"

namespace convscope {

// Shows a call to the pacers before it runs. True if one was told that a step begins, after which
// other blocks may be open.
bool pace(const OpenBlocks& blocks, const Origin& origin, const StepClue& clue,
          const at::Tensor& input);

class Visit {
 public:
  Visit(const OpenBlocks& blocks, const Origin& origin, bool benchmark, const StepClue& clue);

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
  const Origin& origin_;
  Occasion occasion_;
  std::optional<std::string> label_;
  std::unique_ptr<TraceMark> call_mark_;
  // By pass, where a rule had a say and yet PyTorch is to run it.
  std::array<std::shared_ptr<const Outcome>, 3> left_to_pytorch_;
  std::vector<DueCheck> checks_;
};

}  // namespace convscope
