#include "bindings/private_write.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <string_view>
#include <thread>

namespace convscope {
namespace {

// From Linux 5.9, whose headers may not be installed. The numbers are the same on x86 and Arm.
constexpr long kCloseRangeCall = 436;
constexpr unsigned kCloseRangeUnshare = 2;

// Returns errno, or 0. It gives the calling thread an empty descriptor table of its own, so it
// needs a thread that does nothing else. An older kernel refuses, and the process's table is used.
int write_with_own_descriptors(const std::string& path, std::string_view data) {
  syscall(kCloseRangeCall, 0U, ~0U, kCloseRangeUnshare);
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  if (file < 0) return errno;
  int error = 0;
  while (!data.empty() && !error) {
    const ssize_t written = write(file, data.data(), data.size());
    if (written >= 0) data.remove_prefix(written);
    if (written < 0 && errno != EINTR) error = errno;
  }
  if (!error && fsync(file) != 0 && errno != EINVAL) error = errno;  // pipes cannot be synced
  close(file);
  return error;
}

void write_privately(const std::string& path, std::string_view data) {
  int error = 0;
  {
    const pybind11::gil_scoped_release released;
    std::thread([&] { error = write_with_own_descriptors(path, data); }).join();
  }
  if (!error) return;
  errno = error;
  PyErr_SetFromErrno(PyExc_OSError);
  throw pybind11::error_already_set();
}

}  // namespace

void bind_private_write(pybind11::module_& module) {
  module.def("write_privately", write_privately, pybind11::arg("path"), pybind11::arg("data"));
}

}  // namespace convscope
