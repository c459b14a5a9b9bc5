#include "dispatch/blocks.h"

#include <pthread.h>

#include <algorithm>

#include "force/call_context.h"

namespace convscope {
namespace {

// Counts the changes, so that a thread can tell with no lock that its copy is still good.
std::atomic<uint64_t> blocks_version = 1;

// Guarded by state_mutex().
std::shared_ptr<const OpenBlocks>& current_blocks() {
  static auto* const blocks = [] {
    // A forked child, such as a DataLoader worker, starts with no blocks but a server's rules.
    pthread_atfork(nullptr, nullptr, [] {
      std::vector<std::shared_ptr<Rule>> rules;
      if (const RuleStack& open = current_blocks()->rules) rules = *open;
      std::erase_if(rules, [](const auto& rule) { return !rule->passes_to_forks; });
      const auto kept = std::make_shared<OpenBlocks>();
      if (!rules.empty()) kept->rules = std::make_shared<RuleStack::element_type>(rules);
      current_blocks() = kept;
      block_is_open = rule_was_opened = !rules.empty();
      ++blocks_version;
    });
    return new std::shared_ptr<const OpenBlocks>(std::make_shared<OpenBlocks>());
  }();
  return *blocks;
}

template <class Edit>
RuleStack edit_blocks(Edit edit) {
  auto& current = current_blocks();
  const std::lock_guard lock(state_mutex());
  auto next = std::make_shared<OpenBlocks>(*current);
  edit(*next);
  current = next;
  ++blocks_version;
  block_is_open = next->rules || next->is_watched();
  return next->rules;
}

template <class Edit>
void edit_rules(Edit edit) {
  note_block_boundary(edit_blocks([&](OpenBlocks& blocks) {
    std::vector<std::shared_ptr<Rule>> rules;
    if (blocks.rules) rules = *blocks.rules;
    edit(rules);
    blocks.rules = rules.empty() ? nullptr : std::make_shared<RuleStack::element_type>(rules);
  }));
}

}  // namespace

std::shared_ptr<const OpenBlocks> open_blocks() {
  // Weak, so that a thread that has gone quiet keeps no closed recording alive.
  thread_local std::weak_ptr<const OpenBlocks> seen;
  thread_local uint64_t seen_version = 0;
  if (auto blocks = seen.lock(); blocks && seen_version == blocks_version) return blocks;
  const auto& current = current_blocks();
  const std::lock_guard lock(state_mutex());
  seen = current;
  seen_version = blocks_version;
  return current;
}

void open_block(const std::shared_ptr<Recorder>& recorder) {
  edit_blocks([&](OpenBlocks& blocks) { blocks.recorders.push_back(recorder); });
}

void close_block(const std::shared_ptr<Recorder>& recorder) {
  edit_blocks([&](OpenBlocks& blocks) { std::erase(blocks.recorders, recorder); });
}

void open_block(const std::shared_ptr<StepHook>& step_hook) {
  edit_blocks([&](OpenBlocks& blocks) { blocks.step_hooks.push_back(step_hook); });
}

void close_block(const std::shared_ptr<StepHook>& step_hook) {
  edit_blocks([&](OpenBlocks& blocks) { std::erase(blocks.step_hooks, step_hook); });
}

void open_block(const std::shared_ptr<Rule>& rule) {
  rule->opened_in_backward = in_backward();
  rule->hook_depth = saved_tensor_hook_depth();
  rule_was_opened = true;
  edit_rules([&](auto& rules) { rules.push_back(rule); });
}

void close_block(const std::shared_ptr<Rule>& rule) {
  edit_rules([&](auto& rules) { std::erase(rules, rule); });
}

}  // namespace convscope
