#include "seam/blocks.h"

#include <pthread.h>

#include <algorithm>

#include "force/origin.h"

namespace convscope {
namespace {

constexpr size_t kMostRememberedTexts = 100'000;

struct SharedState {
  std::mutex mutex;
  std::shared_ptr<const OpenBlocks> blocks = std::make_shared<OpenBlocks>();
  std::unordered_set<size_t> seen_texts;
};

std::atomic<bool> block_is_open = false, rule_was_opened = false;

// Never destroyed: other threads may still convolve while the process exits.
SharedState& shared_state() {
  static SharedState* const state = [] {
    // A forked child, such as a DataLoader worker, starts with no blocks and an unlocked mutex.
    pthread_atfork([] { shared_state().mutex.lock(); }, [] { shared_state().mutex.unlock(); },
                   [] {
                     shared_state().blocks = std::make_shared<OpenBlocks>();
                     block_is_open = rule_was_opened = false;
                     shared_state().mutex.unlock();
                   });
    return new SharedState;
  }();
  return *state;
}

template <class Edit>
RuleStack edit_blocks(Edit edit) {
  const std::lock_guard lock(state_mutex());
  auto next = std::make_shared<OpenBlocks>(*shared_state().blocks);
  edit(*next);
  block_is_open = next->rules || !next->recorders.empty();
  shared_state().blocks = next;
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

std::mutex& state_mutex() { return shared_state().mutex; }

std::shared_ptr<const OpenBlocks> open_blocks() {
  const std::lock_guard lock(state_mutex());
  return shared_state().blocks;
}

bool any_block_open() { return block_is_open.load(std::memory_order_relaxed); }
bool any_rule_was_opened() { return rule_was_opened.load(std::memory_order_relaxed); }

void open_block(const std::shared_ptr<Recorder>& recorder) {
  edit_blocks([&](OpenBlocks& blocks) { blocks.recorders.push_back(recorder); });
}

void close_block(const std::shared_ptr<Recorder>& recorder) {
  edit_blocks([&](OpenBlocks& blocks) { std::erase(blocks.recorders, recorder); });
}

void open_block(const std::shared_ptr<Rule>& rule) {
  rule->opened_in_backward = in_backward();
  rule->hook_depth = saved_tensor_hook_depth();
  rule->patterns_matched = std::vector<std::atomic<bool>>(rule->patterns.size());
  rule_was_opened = true;
  edit_rules([&](auto& rules) { rules.push_back(rule); });
}

void close_block(const std::shared_ptr<Rule>& rule) {
  edit_rules([&](auto& rules) { std::erase(rules, rule); });
}

bool first_time(const std::string& text) {
  const std::lock_guard lock(state_mutex());
  auto& seen = shared_state().seen_texts;
  if (seen.size() >= kMostRememberedTexts) seen.clear();
  return seen.insert(std::hash<std::string>()(text)).second;
}

bool first_time(const Rule& rule, const std::string& text) {
  return first_time(std::to_string(rule.serial) + ' ' + text);
}

}  // namespace convscope
