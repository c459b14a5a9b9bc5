// What the whole process shares.
#pragma once

#include <atomic>
#include <mutex>
#include <string>

namespace convscope {

// Guards everything that threads share. Never held while running a convolution or Python.
// A forked child finds it unlocked.
std::mutex& state_mutex();

// dispatch/blocks.cpp sets these, so that the folders beneath it need not know of blocks.
inline std::atomic<bool> block_is_open = false;
// From then on, an autograd graph may carry rules whose block has closed.
inline std::atomic<bool> rule_was_opened = false;

// True the first time that it is given this text.
bool first_time(const std::string& text);

}  // namespace convscope
