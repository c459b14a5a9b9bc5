// A backward runs later than its forward, often on another thread and after the block has closed.
// So the rules that are open then say little, and the forward's must be carried over. There are
// three cases, by the autograd node that is running:
//
// - The convolution's own node. The hook put a ContextTag on it, as a pre-hook that does nothing.
// - A node that hides convolutions: a compiled graph, a custom function, a reentrant checkpoint.
//   It was made out of our sight, but autograd numbers each thread's nodes in order. The history
//   notes that number whenever the open rules change, and so tells which were open at any node.
// - Any node of a non-reentrant checkpoint, which reruns the whole forward for its saved tensors.
//   The history serves here too, less the blocks that the rerun is about to open again.
//
// `nest_rules` then sets what was carried among what is open now. The forward's epoch is carried in
// the same ways.
#include "force/call_context.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <deque>

#include "record/graph_nodes.h"

namespace convscope {
namespace {

using torch::autograd::Node;

// Each entry keeps its rules alive, picks and all. So the history is long only while a forward is
// still to be recomputed, and not for a job that opens one table of picks after another.
constexpr size_t kHistoryLength = 512, kLongHistoryLength = 32'768;
constexpr size_t kMostHistoryThreads = 4096;
// Autocast and views put a few nodes between a convolution and its parameter.
constexpr int kStepsToParameter = 4;

std::atomic<LayerFinder> layer_finder = nullptr;

struct ContextTag final : torch::autograd::FunctionPreHook {
  explicit ContextTag(CallContext tagged) : context(std::move(tagged)) {}
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    return grads;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    if (context.rules) {
      TORCH_WARN_ONCE(
          "convscope: compiled autograd does not carry a forward's algorithms to its backward. "
          "Only blocks that are open around backward() apply to it.");
    }
  }

  CallContext context;
};

const CallContext* tag_of(Node& node) {
  for (const auto& hook : node.pre_hooks()) {
    if (const auto* tag = dynamic_cast<const ContextTag*>(hook.get())) return &tag->context;
  }
  return nullptr;
}

struct RuleHistory {
  struct Moment {
    uint64_t thread, sequence;  // autograd's numbers; they count separately on each thread
    RuleStack rules;
    Epoch epoch;
    // A reentrant checkpoint has its number before its calls run, and others may come in between.
    uint64_t first_checkpoint;
  };
  std::deque<Moment> entries;
  std::unordered_map<uint64_t, uint64_t> forgotten_from;  // by thread

  void shorten_to(size_t length) {
    for (; entries.size() > length; entries.pop_front()) {
      if (forgotten_from.size() >= kMostHistoryThreads) forgotten_from.clear();
      forgotten_from.emplace(entries.front().thread, entries.front().sequence);
    }
  }
};

// Since the last backward, a forward has run that may be recomputed.
std::atomic<bool> recomputation_is_due = false;

bool holds_new_picks(const RuleStack& rules) {
  static Serial newest = 0;  // guarded by state_mutex()
  if (!rules || !std::holds_alternative<Apply>(rules->back()->action)) return false;
  return std::exchange(newest, std::max(newest, rules->back()->serial)) < rules->back()->serial;
}

RuleHistory& rule_history() {
  static RuleHistory* const instance = new RuleHistory;
  return *instance;
}

// A program may close a block from an exit handler, which runs after this has been destroyed.
thread_local bool thread_is_ending = false;
thread_local struct LastNoted : RuleStack {
  using RuleStack::operator=;
  ~LastNoted() { thread_is_ending = true; }
} rules_last_noted;
thread_local Epoch epoch_last_noted = 0;
thread_local uint64_t sequence_at_last_forward = 0;

enum class NodeKind { Convolution, SecondOrder, Compiled, ReentrantCheckpoint, Other };

NodeKind kind_by_name(const std::string& name) {
  if (name.starts_with("ConvolutionBackwardBackward")) return NodeKind::SecondOrder;
  if (name.starts_with("ConvolutionBackward")) return NodeKind::Convolution;
  if (name.starts_with("CompiledFunction") || name.ends_with("DifferentiableGraphBackward")) {
    return NodeKind::Compiled;
  }
  return name.find("CheckpointFunction") == name.npos ? NodeKind::Other
                                                      : NodeKind::ReentrantCheckpoint;
}

// A Python node takes the GIL to give its name, so it is asked once for all the calls that it
// hides.
NodeKind kind_of(const Node& node) {
  thread_local std::tuple<const Node*, uint64_t, uint64_t> last;
  thread_local NodeKind kind;
  const std::tuple identity(&node, node.thread_id(), node.sequence_nr());
  if (identity != last) kind = kind_by_name(node.name());
  last = identity;
  return kind;
}

bool is_reentrant_checkpoint(const Node& node) {
  return kind_of(node) == NodeKind::ReentrantCheckpoint;
}

void note_rules(const RuleStack& rules, uint64_t sequence, Epoch epoch) {
  if (thread_is_ending) return;
  rules_last_noted = rules;
  uint64_t first_checkpoint = sequence;
  if (std::exchange(epoch_last_noted, epoch) != epoch) {
    first_checkpoint = std::min(sequence, sequence_at_last_forward);
  }
  const uint64_t thread = at::RecordFunction::currentThreadId();
  const std::lock_guard lock(state_mutex());
  auto& entries = rule_history().entries;
  if (!entries.empty() && entries.back().thread == thread && entries.back().sequence == sequence) {
    first_checkpoint = std::min(first_checkpoint, entries.back().first_checkpoint);
    entries.pop_back();  // no node was made under it
  }
  entries.push_back({thread, sequence, rules, epoch, first_checkpoint});
  const bool is_long = !holds_new_picks(rules) && recomputation_is_due;
  rule_history().shorten_to(is_long ? kLongHistoryLength : kHistoryLength);
}

RuleStack rules_when_made(const Node& node) {
  if (!rule_was_opened) return nullptr;
  {
    const std::lock_guard lock(state_mutex());
    const auto& [entries, forgotten_from] = rule_history();
    for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
      if (entry->thread == node.thread_id() && entry->sequence <= node.sequence_nr()) {
        return entry->rules;
      }
    }
    const auto forgotten = forgotten_from.find(node.thread_id());
    if (forgotten == forgotten_from.end() || forgotten->second > node.sequence_nr()) return nullptr;
  }
  TORCH_WARN(
      "convscope: so many blocks have opened since this graph was made that any algorithm forced "
      "for its recomputed or compiled convolutions is lost. Run backward() inside the block.");
  return nullptr;
}

Epoch epoch_when_made(const Node& node) {
  if (!rule_was_opened) return newest_epoch;
  const auto start = is_reentrant_checkpoint(node) ? &RuleHistory::Moment::first_checkpoint
                                                   : &RuleHistory::Moment::sequence;
  const std::lock_guard lock(state_mutex());
  const auto& entries = rule_history().entries;
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (entry->thread == node.thread_id() && (*entry).*start <= node.sequence_nr()) {
      return entry->epoch;
    }
  }
  return newest_epoch;
}

// This call's node, or that of the custom function around it, already has its number.
uint64_t own_sequence() { return std::max<uint64_t>(at::sequence_number::peek(), 1) - 1; }

// A checkpoint is recomputed by whichever of its nodes runs first. That node may lie in a block
// that the checkpointed function opens itself, and will open again at the right place.
RuleStack rules_for_recomputation(const Node& node) {
  const RuleStack rules = rules_when_made(node);
  if (!rules || is_reentrant_checkpoint(node)) return rules;
  auto outside = *rules;
  std::erase_if(outside,
                [](const auto& rule) { return rule->hook_depth && !rule->encloses_hooks; });
  return outside.empty() ? nullptr : std::make_shared<RuleStack::element_type>(std::move(outside));
}

// The forward's rules beat those around backward(), but not those that a recomputation opens.
RuleStack nest_rules(const RuleStack& open, const RuleStack& carried) {
  if (!carried || open == carried) return open;
  if (!open) return carried;
  std::vector<std::shared_ptr<Rule>> rules;
  const auto add_open = [&](bool opened_in_backward) {
    for (const auto& rule : *open) {
      if (rule->opened_in_backward == opened_in_backward &&
          std::find(carried->begin(), carried->end(), rule) == carried->end()) {
        rules.push_back(rule);
      }
    }
  };
  add_open(false);
  rules.insert(rules.end(), carried->begin(), carried->end());
  add_open(true);
  return std::make_shared<RuleStack::element_type>(std::move(rules));
}

LayerPtr layer_owning(const at::Tensor& weight, Node* node) {
  static const LayerPtr& compiled = *new LayerPtr(new Layer{
      .owners = {},
      .name = {},
      .model = {},
      .compiled = true,
      .why_unnamed = "it is the backward of scripted or generated code that shows no module"});
  const NodeKind kind = node ? kind_of(*node) : NodeKind::Other;
  if (kind == NodeKind::Compiled) {
    // Also a compiler: a backward graph is compiled, and tuned, within its node's first run.
    const LayerPtr running = find_layer();
    return running && running->compiled ? running : compiled;
  }
  if (kind != NodeKind::Convolution && kind != NodeKind::SecondOrder) return find_layer();

  // The forward ran outside every block. A block that has the model can still name the weight.
  auto layer = std::make_shared<Layer>();
  layer->owners.push_back(reinterpret_cast<uintptr_t>(weight.unsafeGetTensorImpl()));
  node = node->next_edge(1).function.get();
  for (int step = 0; node && step < kStepsToParameter; ++step) {
    if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) {
      layer->owners.push_back(reinterpret_cast<uintptr_t>(leaf->variable.unsafeGetTensorImpl()));
    }
    node = node->num_outputs() == 1 ? node->next_edge(0).function.get() : nullptr;
  }
  return layer;
}

}  // namespace

void set_layer_finder(LayerFinder finder) { layer_finder = finder; }

LayerPtr find_layer() {
  const LayerFinder finder = layer_finder;
  return finder ? finder() : nullptr;
}

bool in_backward() { return torch::autograd::get_current_node() != nullptr; }

size_t saved_tensor_hook_depth() {
  return at::SavedTensorDefaultHooks::get_tls_state().stack.size();
}

CallContext forward_context(const RuleStack& open, bool wants_layer) {
  const auto node = torch::autograd::get_current_node();
  if (!node) {
    if (open != rules_last_noted) note_rules(open, own_sequence(), thread_epoch());
    if (open) {
      for (const auto& rule : *open) {
        if (rule->hook_depth && saved_tensor_hook_depth() > rule->hook_depth)
          rule->encloses_hooks = true;
      }
    }
    return {wants_layer ? find_layer() : nullptr, open};
  }
  if (kind_of(*node) == NodeKind::SecondOrder) {
    const CallContext* tag = tag_of(*node);
    return {tag ? tag->layer : nullptr, nest_rules(open, tag ? tag->rules : nullptr), true};
  }
  return {find_layer(), nest_rules(open, rules_for_recomputation(*node))};
}

void place_in_step(CallContext& context, const StepHint& hint, int device) {
  if (const auto node = torch::autograd::get_current_node()) {
    note_backward_of(node->thread_id());
    const CallContext* tag = context.second_order ? tag_of(*node) : nullptr;
    context.epoch = tag ? tag->epoch : epoch_when_made(*node);
    // A checkpoint within a reentrant one makes its nodes only now, perhaps on another thread.
    if (context.rules && is_reentrant_checkpoint(*node) && may_be_recomputed() &&
        (!rules_last_noted || *rules_last_noted != *context.rules ||
         epoch_last_noted != context.epoch)) {
      note_rules(context.rules, own_sequence(), context.epoch);
    }
  } else {
    if (follow_steps(hint, context.rules ? context.rules->front()->serial : 0, device) &&
        recomputation_is_due.exchange(false)) {
      const std::lock_guard lock(state_mutex());
      rule_history().shorten_to(kHistoryLength);
    }
    if (!recomputation_is_due && may_be_recomputed()) recomputation_is_due = true;
    context.epoch = thread_epoch();
    if (context.rules && epoch_last_noted != context.epoch) {
      const bool has_node = hint.builds_graph || in_custom_function();
      note_rules(context.rules, has_node ? own_sequence() : at::sequence_number::peek(),
                 context.epoch);
    }
  }
  sequence_at_last_forward = at::sequence_number::peek();
}

CallContext backward_context(const RuleStack& open, const at::Tensor& weight) {
  const auto node = torch::autograd::get_current_node();
  if (node) note_backward_of(node->thread_id());
  if (const CallContext* tag = node ? tag_of(*node) : nullptr) {
    return {tag->layer ? tag->layer : layer_owning(weight, node.get()),
            nest_rules(open, tag->rules), tag->second_order, tag->epoch};
  }
  const RuleStack rules = nest_rules(open, node ? rules_when_made(*node) : nullptr);
  return {rules || block_is_open || capture_is_running ? layer_owning(weight, node.get()) : nullptr,
          rules, false, node && rules ? epoch_when_made(*node) : newest_epoch.load()};
}

void tag_node_of(const at::Tensor& result, const CallContext& context) {
  if (result.defined() && result.grad_fn()) {
    result.grad_fn()->add_pre_hook(std::make_unique<ContextTag>(context));
  }
}

void note_block_boundary(const RuleStack& open) {
  note_rules(open, at::sequence_number::peek(), thread_epoch());
}

bool history_shows_rules() { return rules_last_noted != nullptr; }

}  // namespace convscope
