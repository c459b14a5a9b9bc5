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
  bool has_waited = false;       // a stand-in has run this size's first calls
  std::vector<const Ban*> bans;  // innermost first
  size_t inner_bans = 0;  // how many of them lie inside the deciding rule, and so bind it too

  bool wants_check() const {
    const Force* force = std::get_if<Force>(&rule->action);
    return force && force->check;
  }
};

// What may be borrowed. Each is what is left once the one before it has been declined.
enum class Borrowing { StandIn, Pick, Nothing };

// Nothing if PyTorch is left to choose. Throws for a rule that cannot be kept.
std::optional<Decision> decide(const Origin& origin, const Call& call, Borrowing borrowing);

bool needs_layer(const RuleStack& rules);

// "layer 'conv1' (8x3x32x32 >16 k3 ...)", for messages.
std::string describe_site(const Rule& rule, const Origin& origin, const Call& call);

}  // namespace convscope
