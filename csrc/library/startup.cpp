// What the library does as it loads. It must be the last file to be linked, so that everything else
// of ours has been initialised.
#include <unistd.h>

#include <cstdlib>
#include <stdexcept>

#include "dispatch/hook.h"
#include "library/convscope.h"
#include "library/ending.h"
#include "library/launched.h"
#include "library/libtorch.h"

// Null unless the Python package is what loads the library.
extern "C" [[gnu::weak]] void convscope_python_is_here();

namespace convscope {
namespace {

std::string variable_or_empty(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

void load_kernels_of_environment() {
  const std::string kernels = variable_or_empty("CONVSCOPE_KERNELS");
  if (const char* failure = kernels.empty() ? nullptr : convscope_load_kernels(kernels.c_str())) {
    say_on_stderr(std::string("CONVSCOPE_KERNELS is not used. ") + failure);
  }
}

void apply_picks_of_environment() {
  const std::string picks = variable_or_empty("CONVSCOPE_PICKS"),
                    nearby = variable_or_empty("CONVSCOPE_NEARBY");
  if (picks.empty()) return;
  if (!nearby.empty() && nearby != "0" && nearby != "1") {
    say_on_stderr("CONVSCOPE_NEARBY is ignored, since it is neither 0 nor 1.");
  }
  if (const char* failure = convscope_apply(picks.c_str(), nearby == "1" ? CONVSCOPE_NEARBY : 0)) {
    say_on_stderr(std::string("CONVSCOPE_PICKS is not applied. ") + failure);
  }
}

// The program and its children see the environment that `convscope run` was given.
std::string take_run_folder() {
  const std::string folder = variable_or_empty("CONVSCOPE_RUN");
  if (folder.empty()) return "";
  const char* preload = std::getenv("CONVSCOPE_RUN_PRELOAD");
  preload ? setenv("LD_PRELOAD", preload, 1) : unsetenv("LD_PRELOAD");
  unsetenv("CONVSCOPE_RUN_PRELOAD");
  unsetenv("CONVSCOPE_RUN");
  return folder;
}

bool start_library() noexcept {
  // There blocks decide, and picks must not reach the worker that times the candidates.
  if (convscope_python_is_here) return true;
  std::string folder;
  try {
    folder = take_run_folder();
    const std::string foreign = why_libtorch_is_foreign();
    // Now, since it is not safe once other threads convolve.
    if (foreign.empty()) install_hook();
    load_kernels_of_environment();
    apply_picks_of_environment();
    if (folder.empty()) return true;
    if (!foreign.empty()) throw std::runtime_error(foreign);
    begin_launched_program(folder);
  } catch (const std::exception& error) {
    say_on_stderr(error.what());
    if (!folder.empty()) _exit(1);  // it runs as was asked, or not at all
  }
  return true;
}

[[maybe_unused]] const bool library_has_started = start_library();

}  // namespace
}  // namespace convscope
