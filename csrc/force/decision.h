// What the open rules, taken together, ask for one pass of one call.
#pragma once

#include "aten/call.h"
#include "force/origin.h"
#include "record/outcome.h"

namespace convscope {

struct Decision {
  const Rule* rule = nullptr;  // the one that decided
  Chosen chosen = Chosen::Unknown;
  const Selector* selector = nullptr;      // never null once decided
  const Pick* pick = nullptr;              // if that is where the selector comes from
  const Lender* lender = nullptr;          // or that
  std::shared_ptr<const PickTable> table;  // keeps them alive
  bool size_was_given = false;   // to the lender's tune, so the user expects a pick for it
  std::vector<const Ban*> bans;  // innermost first
  size_t inner_bans = 0;  // how many of them lie inside the deciding rule, and so bind it too

  bool wants_check() const {
    const Force* force = std::get_if<Force>(&rule->action);
    return force && force->check;
  }
};

// Nothing if PyTorch is left to choose. Throws for a rule that cannot be kept.
// Without `may_borrow`, it is what is to run once a borrowed pick has been declined.
std::optional<Decision> decide(const Origin& origin, const Call& call, bool may_borrow);

bool needs_layer(const RuleStack& rules);

// "layer 'conv1' (8x3x32x32 >16 k3 ...)", for messages.
std::string describe_site(const Rule& rule, const Origin& origin, const Call& call);

}  // namespace convscope
