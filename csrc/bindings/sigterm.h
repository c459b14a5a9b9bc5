// Buys time to save a recording before SIGTERM ends the process.
//
// The handler is installed below Python, so the script still sees SIG_DFL and may set its own, and
// it works while the main thread is stuck in a C call.
#pragma once

namespace convscope {

// If SIGTERM has its default action, it will instead write a byte to `fd`. A second one kills.
void defer_sigterm(int fd);
void die_of_sigterm();

}  // namespace convscope
