#include "library/ending.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <cstdlib>

namespace convscope {

// A file that the job opened after closing stderr is told apart by close-on-exec, which Python sets
// on every file and a redirection does not.
void write_to_stderr(std::string_view text) {
  pollfd target = {STDERR_FILENO, POLLOUT, 0};
  if (fcntl(STDERR_FILENO, F_GETFD) == 0 && poll(&target, 1, 0) == 1 && target.revents == POLLOUT) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
  }
}

void say_on_stderr(const std::string& text) { write_to_stderr("convscope: " + text + '\n'); }

// Other exit handlers can neither read the exit status nor change it. glibc's can: it lets one
// call exit() again, and goes on with the rest.
void fail_unless_failed(int status, const std::string& message) {
  struct ExitFailure {
    int status;
    std::string message;
  };
  on_exit(
      [](int own_status, void* data) {
        if (own_status != 0) return;
        const auto* failure = static_cast<ExitFailure*>(data);
        write_to_stderr(failure->message);
        std::exit(failure->status);
      },
      new ExitFailure{status, message});
}

}  // namespace convscope
