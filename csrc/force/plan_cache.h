// The prepared algorithms. Threads share them, so a server's new worker builds none.
#pragma once

#include "aten/algorithm.h"
#include "aten/call.h"
#include "force/epoch.h"
#include "record/outcome.h"

namespace convscope {

struct CachedPlan {
  std::shared_ptr<const Algorithm> algorithm;  // null if the request was refused for good
  std::shared_ptr<const Outcome> outcome;
  Serial last_rule = 0;  // the block that last ran it, and so has had its warnings
  Epoch since = 0;       // when it was built
};

// As it was before `rule` became the last to run it.
std::optional<CachedPlan> find_plan(const Call& call, const std::string& key, Serial rule);
// Of threads that build one at the same time, the first to finish is kept.
void store_plan(const Call& call, const std::string& key, CachedPlan plan);

// A refusal that may have been one bad moment holds on every thread until a later epoch, which is
// begun after twice as many calls each time. So it cannot switch a pick off for good, nor cost a
// failed build at every call.
void note_setback(const std::string& key, Epoch epoch, const std::string& reason);
// Counts the call, and gives the reason, if one holds in this epoch.
std::optional<std::string> setback_in(const std::string& key, Epoch epoch);

// For a plan that a CUDA graph has captured: the graph may need its kernels for ever.
void keep_for_ever(std::shared_ptr<const Algorithm> algorithm);

}  // namespace convscope
