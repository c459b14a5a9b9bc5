// A CUDA graph's replay counts as the calls that it captured, for recorders and for step hooks.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>

#include "core/json.h"

namespace convscope {

struct CapturedGraph;

// `graph` is null if it was captured before we listened. `launch` returns whether it succeeded.
void watch_replay(const std::shared_ptr<const CapturedGraph>& graph,
                  c10::function_ref<bool()> launch);

// The graphs that were replayed under a trace since the last call, with the rows of their calls.
Json take_traced_graphs();

}  // namespace convscope
