// A CUDA graph replays what was captured, whatever rules are open then. This says when that
// ignores one. It listens to libtorch_cuda's calls that capture, instantiate and launch graphs.
#pragma once

#include "aten/call.h"
#include "force/call_context.h"

namespace convscope {

void listen_to_graphs();

// Then the hook must see every call, even with no block open.
inline std::atomic<bool> capture_is_running = false;

void note_if_captured(const CallContext& context, const std::vector<Call>& calls);

}  // namespace convscope
