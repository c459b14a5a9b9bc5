// What the open rules, taken together, ask for one pass of one call.
#pragma once

#include "aten/call.h"
#include "force/call_context.h"
#include "record/outcome.h"

namespace convscope {

struct Decision {
  Rule* rule = nullptr;  // the one that decided
  Chosen chosen = Chosen::Unknown;
  const Selector* selector = nullptr;      // never null once decided
  const Pick* pick = nullptr;              // if that is where the selector comes from
  const NearbyPick* nearby = nullptr;      // or that
  std::shared_ptr<const PickTable> table;  // keeps them alive
  bool size_was_given = false;   // to the source pick's tune, so the user expects a pick for it
  bool has_waited = false;       // this size has kept coming, and so repays a compile
  std::vector<const Ban*> bans;  // innermost first
  size_t inner_bans = 0;  // how many of them lie inside the deciding rule, and so bind it too

  bool wants_check() const {
    const Force* force = std::get_if<Force>(&rule->action);
    return force && force->check;
  }
  std::string bans_text() const;
};

bool bans_tf32(const Ban* ban);

// What a size with no pick may run. Each is what is left once the one before it has been declined.
enum class NearbyOffer { AnySizeKernel, Pick, Nothing };

// Why an apply block has nothing for a call. `Seen` is for a size that its tune was given, and for
// auto(), which expects any. `Fused` is for a call that is better off without its pick.
enum class Miss { OtherDevice, Unseen, Seen, Fused };
using Misses = c10::SmallVector<std::pair<Rule*, Miss>, 2>;

// Nothing if PyTorch is left to choose. Throws for a rule that cannot be kept. `misses` gets the
// apply blocks that had nothing, unless another of the user's blocks stepped in.
std::optional<Decision> decide(const CallContext& context, const Call& call, NearbyOffer offer,
                               Misses& misses);

// These count a call for an apply block, and do nothing for other rules. A strict one throws for a
// miss.
void count_miss(Rule& rule, Miss why, const CallContext& context, const Call& call);
void count_hit(Rule& rule, Chosen chosen);

bool needs_layer(const RuleStack& rules);

// "layer 'conv1' (8x3x32x32 >16 k3 ...)", for messages.
std::string describe_site(const Rule& rule, const CallContext& context, const Call& call);

}  // namespace convscope
