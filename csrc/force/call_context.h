// Carries a forward's layer and rules to its backward.
#pragma once

#include "force/rule.h"

namespace at {
class Tensor;
}

namespace convscope {

struct CallContext {
  LayerPtr layer;
  RuleStack rules;
  // A double backward arrives as forward calls, on problems that the user never wrote.
  bool second_order = false;
  Epoch epoch = newest_epoch;
};

void set_layer_finder(LayerFinder finder);
LayerPtr find_layer();
bool in_backward();
size_t saved_tensor_hook_depth();

// `open` is the stack of rules whose blocks are open now.
CallContext forward_context(const RuleStack& open, bool wants_layer);
// Gives a forward its epoch, just before it runs.
void place_in_step(CallContext& context, const StepHint& hint, int device);
CallContext backward_context(const RuleStack& open, const at::Tensor& weight);

void tag_node_of(const at::Tensor& result, const CallContext& context);

void note_block_boundary(const RuleStack& open);
// Whether this thread's history still shows rules, so that its next forward must correct it.
bool history_shows_rules();

}  // namespace convscope
