#include "bindings/sigterm.h"

#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

namespace convscope {
namespace {

int sigterm_fd = -1;
pid_t sigterm_owner = 0;
std::atomic<bool> sigterm_seen = false;

void die_of_sigterm() {
  signal(SIGTERM, SIG_DFL);
  kill(getpid(), SIGTERM);
}

void on_sigterm(int) {
  const int saved_errno = errno;
  // A forked child inherits the handler, but not the thread that would finish the job.
  if (getpid() != sigterm_owner || sigterm_seen.exchange(true) || write(sigterm_fd, "T", 1) != 1) {
    die_of_sigterm();
  }
  errno = saved_errno;
}

// If SIGTERM has its default action, it will instead write a byte to `fd`. A second one kills.
void defer_sigterm(int fd) {
  struct sigaction action = {};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  sigterm_fd = fd;
  sigterm_owner = getpid();
  action.sa_handler = on_sigterm;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void bind_sigterm(pybind11::module_& module) {
  module.def("defer_sigterm", defer_sigterm).def("die_of_sigterm", die_of_sigterm);
}

}  // namespace convscope
