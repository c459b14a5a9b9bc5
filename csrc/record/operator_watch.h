// Lets any thread get a word in on the thread that torch's profiler follows, which alone can stop
// it. A process has one profiler, and so one watch.
#pragma once

#include <cstdint>

namespace convscope {

// Counts this thread's operators, and those of the backward passes that it runs.
void watch_operators(void (*on_interrupt)());
void stop_watching_operators();  // on the same thread

int64_t operators_begun();  // in the latest watch
int64_t operators_open();   // begun in any watch, and not yet ended

// From now on, `on_interrupt` is called before each operator of the watched thread.
void interrupt_operators();
// Calls it if that is due here. Never in a backward, which would put the stopped profiler back.
void answer_interrupt();

}  // namespace convscope
