// Does before the first request what each pick's first call would: compile, plan, load and check.
// Free of ATen, because the bindings include it.
#pragma once

#include "force/rule.h"

namespace convscope {

struct PreparedPicks {
  int64_t ready = 0, failed = 0;      // problems
  std::vector<std::string> messages;  // why each failed, and any other warning
};

// Runs each of an apply block's picks once on zeros, under torch's flags and the `open` blocks as
// they stand, and waits. No block counts those calls. Device -1 is the CPU.
PreparedPicks prepare_picks(const std::shared_ptr<Rule>& apply, const RuleStack& open, int device);

// Compiles what they may need beyond that: for other layouts, and at nearby sizes.
void compile_variants(const Rule& apply, int device);

}  // namespace convscope
