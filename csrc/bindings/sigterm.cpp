#include "bindings/sigterm.h"

#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <thread>

#include "library/ending.h"

namespace convscope {
namespace {

// Leaves the system half a second to take the process down, of the two that are promised.
constexpr std::chrono::milliseconds kTimeToSave{1500};

pid_t sigterm_owner = 0;
sem_t sigterm_arrived;
std::atomic<bool> sigterm_seen = false;

[[noreturn]] void die_of_sigterm() {
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGTERM);
  signal(SIGTERM, SIG_DFL);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(SIGTERM);
  _exit(128 + SIGTERM);  // a container's first process is immune to the default action
}

void on_sigterm(int) {
  // A forked child inherits the handler, but not the threads that would finish the job.
  if (getpid() != sigterm_owner || sigterm_seen.exchange(true)) die_of_sigterm();
  const int saved_errno = errno;
  sem_post(&sigterm_arrived);
  errno = saved_errno;
}

void keep_deadline() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // signals are for the script's threads
  while (sem_wait(&sigterm_arrived) != 0) continue;
  std::this_thread::sleep_for(kTimeToSave);
  write_to_stderr(
      "convscope: SIGTERM left no time to save; the latest convolutions may not be on disk.\n");
  die_of_sigterm();
}

// Callers hold the GIL, as signal.signal() does, so a handler of the script's is never overwritten.
void swap_sigterm_handler(sighandler_t expected, sighandler_t next) {
  struct sigaction action = {};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != expected) return;
  action.sa_handler = next;
  action.sa_flags = SA_RESTART;
  sigaction(SIGTERM, &action, nullptr);
}

// If SIGTERM has its default action, that is put off until release_sigterm(), the deadline or a
// second SIGTERM. May be called again, for a script that has put the default back.
void defer_sigterm() {
  if (sigterm_owner != getpid()) {  // a forked rank needs a thread of its own
    sem_init(&sigterm_arrived, 0, 0);
    std::thread(keep_deadline).detach();
    sigterm_owner = getpid();
  }
  swap_sigterm_handler(SIG_DFL, on_sigterm);
}

void release_sigterm() {
  swap_sigterm_handler(on_sigterm, SIG_DFL);
  if (sigterm_seen) die_of_sigterm();
}

}  // namespace

void bind_sigterm(pybind11::module_& module) {
  module.def("defer_sigterm", defer_sigterm)
      .def("sigterm_pending", [] { return sigterm_seen.load(); })
      .def("release_sigterm", release_sigterm);
}

}  // namespace convscope
