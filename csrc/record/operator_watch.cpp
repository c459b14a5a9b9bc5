#include "record/operator_watch.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>

#include "aten/silence.h"

namespace convscope {
namespace {

std::atomic<int64_t> begun_count = 0, open_count = 0;
std::atomic<bool> interrupt_is_due = false;
thread_local void (*interrupt_handler)() = nullptr;
thread_local at::CallbackHandle watch_handle = 0;

std::unique_ptr<at::ObserverContext> operator_begins(const at::RecordFunction&) {
  ++begun_count;
  ++open_count;
  answer_interrupt();
  return nullptr;
}

void operator_ends(const at::RecordFunction&, at::ObserverContext*) { --open_count; }

}  // namespace

void watch_operators(void (*on_interrupt)()) {
  begun_count = 0;
  interrupt_is_due = false;
  interrupt_handler = on_interrupt;
  watch_handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(operator_begins, operator_ends));
}

void stop_watching_operators() {
  if (std::exchange(interrupt_handler, nullptr)) at::removeCallback(watch_handle);
}

int64_t operators_begun() { return begun_count; }
int64_t operators_open() { return open_count; }

void interrupt_operators() { interrupt_is_due = true; }

void answer_interrupt() {
  if (!interrupt_is_due || !interrupt_handler) return;
  if (torch::autograd::get_current_graph_task_id() != -1) return;
  SilentWarnings silent;  // a profiler that is stopped warns of the operators that are still open
  interrupt_handler();
}

}  // namespace convscope
