// What the open rules, taken together, ask for one pass of one call.
#pragma once

#include "aten/call.h"
#include "force/origin.h"

namespace convscope {

struct Decision {
  const Rule* rule = nullptr;  // the one that decided
  const char* chosen = "";     // for the recording
  std::string selector;        // empty: the best-ranked algorithm that the bans leave
  std::vector<const Rule*> bans;
  size_t inner_bans = 0;  // how many of them lie inside the deciding rule, and so bind it too
};

// Nothing if PyTorch is left to choose. Throws for a rule that cannot be kept.
std::optional<Decision> decide(const Origin& origin, const Call& call);

bool needs_layer(const RuleStack& rules);

// "layer 'conv1' (8x3x32x32 * ...)", for messages.
std::string describe_site(const Rule& rule, const Origin& origin, const Call& call);

}  // namespace convscope
