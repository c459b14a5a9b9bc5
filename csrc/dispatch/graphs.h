// Listens to libtorch_cuda's calls that capture, instantiate and launch CUDA graphs, and so knows
// the calls of each replay. A graph replays what was captured, whatever rules are open then, and
// this says when that ignores one.
#pragma once

namespace convscope {

void listen_to_graphs();

}  // namespace convscope
