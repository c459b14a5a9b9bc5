// From a decision to an algorithm: the first that it allows and that really runs.
#pragma once

#include "force/decision.h"
#include "force/plan_cache.h"

namespace convscope {

// Everything that `prepare` goes by, as a key for the plan cache.
std::string request_key(const Decision& decision, const Call& call);

// `run` carries the call out, and throws Refused if it cannot. This throws Refused if nothing ran.
CachedPlan prepare(const Decision& decision, const Call& call,
                   c10::function_ref<void(const Algorithm&)> run);

// A few ids that would do, for an error message.
std::string alternatives(const Call& call);

}  // namespace convscope
