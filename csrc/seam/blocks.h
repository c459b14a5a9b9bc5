// The blocks that are open. They are process-wide, and may open and close on any thread.
#pragma once

#include <mutex>

#include "force/rule.h"
#include "record/recorder.h"

namespace convscope {

// Guards everything that threads share. Never held while running a convolution or Python.
std::mutex& state_mutex();

struct OpenBlocks {
  std::vector<std::shared_ptr<Recorder>> recorders;
  RuleStack rules;
};
std::shared_ptr<const OpenBlocks> open_blocks();

bool any_block_open();
// From then on, an autograd graph may carry rules whose block has closed.
bool any_rule_was_opened();

void open_block(const std::shared_ptr<Recorder>& recorder);
void close_block(const std::shared_ptr<Recorder>& recorder);
void open_block(const std::shared_ptr<Rule>& rule);
void close_block(const std::shared_ptr<Rule>& rule);

// True the first time that it is given this text.
bool first_time(const std::string& text);
// Likewise for one block. A warning from an earlier block must not leave a later one silent.
bool first_time(const Rule& rule, const std::string& text);

}  // namespace convscope
