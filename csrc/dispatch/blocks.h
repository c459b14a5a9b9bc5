// The blocks that are open. They are process-wide, and may open and close on any thread.
#pragma once

#include "force/rule.h"
#include "record/recorder.h"
#include "record/step_hook.h"

namespace convscope {

struct OpenBlocks {
  bool is_watched() const { return !recorders.empty() || !step_hooks.empty(); }

  std::vector<std::shared_ptr<Recorder>> recorders;
  std::vector<std::shared_ptr<StepHook>> step_hooks;
  RuleStack rules;
};
std::shared_ptr<const OpenBlocks> open_blocks();

void open_block(const std::shared_ptr<Recorder>& recorder);
void close_block(const std::shared_ptr<Recorder>& recorder);
void open_block(const std::shared_ptr<StepHook>& step_hook);
void close_block(const std::shared_ptr<StepHook>& step_hook);
void open_block(const std::shared_ptr<Rule>& rule);
void close_block(const std::shared_ptr<Rule>& rule);

}  // namespace convscope
