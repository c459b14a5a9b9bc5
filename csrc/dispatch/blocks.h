// The blocks that are open. They are process-wide, and may open and close on any thread.
#pragma once

#include "force/rule.h"
#include "record/step_hook.h"
#include "record/recorder.h"

namespace convscope {

struct OpenBlocks {
  bool is_watched() const { return !recorders.empty() || !pacers.empty(); }

  std::vector<std::shared_ptr<Recorder>> recorders;
  std::vector<std::shared_ptr<Pacer>> pacers;
  RuleStack rules;
};
std::shared_ptr<const OpenBlocks> open_blocks();

void open_block(const std::shared_ptr<Recorder>& recorder);
void close_block(const std::shared_ptr<Recorder>& recorder);
void open_block(const std::shared_ptr<Pacer>& pacer);
void close_block(const std::shared_ptr<Pacer>& pacer);
void open_block(const std::shared_ptr<Rule>& rule);
void close_block(const std::shared_ptr<Rule>& rule);

}  // namespace convscope
