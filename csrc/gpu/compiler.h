// Turns CUDA source into something that the driver can load, with NVRTC. It needs no GPU.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

namespace convscope {

// What to ask NVRTC for, on a GPU that may be newer than it: "sm_90" for machine code, or
// "compute_90" for PTX, which the driver finishes. Throws Refused if the GPU is older than `known`.
std::string nvrtc_target(int architecture, const std::vector<int>& known);

// A source that starts with this is compiled for sm_90a and the like, which have instructions that
// no other GPU has, not even a later one.
constexpr const char* kArchitectureSpecific = "// For this architecture alone.\n";

// Throws Refused if it does not compile. Of threads that ask for one source at once, one compiles.
std::string compile_kernels(const std::string& source, int architecture);

// While this lives, whenever its thread has to compile, each spare core runs `work`. That
// should return soon after the stop, since the thread waits for it: none is left running in a job.
class BackgroundCompile {
 public:
  using Work = std::function<void(int architecture, std::stop_token)>;

  explicit BackgroundCompile(Work work);
  BackgroundCompile(const BackgroundCompile&) = delete;
  ~BackgroundCompile();

 private:
  Work work_;
  const Work* outer_;
};

}  // namespace convscope
