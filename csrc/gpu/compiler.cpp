#include "gpu/compiler.h"

#include <nvrtc.h>
#include <sched.h>

#include <condition_variable>
#include <list>
#include <set>
#include <thread>
#include <utility>

#include "core/errors.h"
#include "gpu/disk_cache.h"
#include "gpu/kernel_file.h"

namespace convscope {
namespace {

constexpr size_t kMostKernelBytesOnDisk = size_t{256} << 20;
constexpr int kMostHelpers = 15;  // each takes some 20 MiB while it compiles

thread_local const BackgroundCompile::Work* background_work = nullptr;

// Held by one thread at a time, for each key.
class Claim {
 public:
  explicit Claim(std::string_view key) : key_(key) {
    std::unique_lock lock(all().mutex);
    all().released.wait(lock, [&] { return all().keys.insert(key).second; });
  }
  ~Claim() {
    const std::lock_guard lock(all().mutex);
    all().keys.erase(key_);
    all().released.notify_all();
  }

 private:
  struct Claims {
    std::mutex mutex;
    std::condition_variable released;
    std::set<std::string_view> keys;
  };
  static Claims& all() {
    static auto& claims = *new Claims;
    return claims;
  }

  std::string_view key_;
};

// They only save time, so one that cannot start, or fails, is done without.
class Helpers {
 public:
  explicit Helpers(int architecture) {
    cpu_set_t cores;
    if (!background_work || sched_getaffinity(0, sizeof cores, &cores) != 0) return;
    const auto help = [architecture, work = background_work, stop = stop_.get_token()] {
      try {
        (*work)(architecture, stop);
      } catch (const std::exception&) {
      }
    };
    try {
      for (int left = std::min(CPU_COUNT(&cores) - 1, kMostHelpers); left > 0; --left) {
        threads_.emplace_back(help);
      }
    } catch (const std::system_error&) {
    }
  }
  ~Helpers() { stop_.request_stop(); }

 private:
  std::stop_source stop_;
  std::list<std::jthread> threads_;
};

int nvrtc_release() {
  int major = 0, minor = 0;
  nvrtcVersion(&major, &minor);
  return 100 * major + minor;
}

std::vector<int> nvrtc_architectures() {
  int count = 0;
  nvrtcGetNumSupportedArchs(&count);
  std::vector<int> known(count);
  nvrtcGetSupportedArchs(known.data());
  return known;
}

std::string run_nvrtc(const std::string& source, const std::string& target) {
  const std::string architecture = "-arch=" + target;
  const char* options[] = {architecture.c_str(), "-std=c++17"};
  nvrtcProgram program = nullptr;
  nvrtcResult status =
      nvrtcCreateProgram(&program, source.c_str(), "convscope.cu", 0, nullptr, nullptr);
  if (status == NVRTC_SUCCESS) status = nvrtcCompileProgram(program, 2, options);
  const auto read = [&](auto get_size, auto get) {
    size_t size = 0;
    get_size(program, &size);
    std::string bytes(size, '\0');
    get(program, bytes.data());
    return bytes;
  };
  const std::string output = status != NVRTC_SUCCESS
                                 ? read(nvrtcGetProgramLogSize, nvrtcGetProgramLog)
                             : target.starts_with("sm_") ? read(nvrtcGetCUBINSize, nvrtcGetCUBIN)
                                                         : read(nvrtcGetPTXSize, nvrtcGetPTX);
  nvrtcDestroyProgram(&program);
  if (status != NVRTC_SUCCESS) {
    throw Refused(std::string("NVRTC: ") + nvrtcGetErrorString(status) + ": " + output.c_str());
  }
  return output;
}

}  // namespace

std::string nvrtc_target(int architecture, const std::vector<int>& known) {
  // Machine code for the first of a generation runs on the rest of it. A nearer one may not: sm_87
  // and sm_101 are embedded chips, with code of their own.
  for (const int fitting : {architecture, architecture / 10 * 10}) {
    if (std::ranges::count(known, fitting)) return "sm_" + std::to_string(fitting);
  }
  int nearest = 0;
  for (const int older : known) {
    if (older < architecture) nearest = std::max(nearest, older);
  }
  if (!nearest) {
    throw Refused("this torch's NVRTC no longer compiles for sm_" + std::to_string(architecture) +
                  "; use a torch built for an older CUDA");
  }
  return "compute_" + std::to_string(nearest);
}

std::string compile_kernels(const std::string& source, int architecture) {
  const std::string target = source.starts_with(kArchitectureSpecific)
                                 ? "sm_" + std::to_string(architecture) + 'a'
                                 : nvrtc_target(architecture, nvrtc_architectures());
  // NVRTC's own cache, from 12.9, spares only its last stage.
  const DiskCache cache("kernels", kMostKernelBytesOnDisk);
  const std::string key = std::to_string(nvrtc_release()) + ' ' + target + '\n' + source;
  std::optional<Helpers> helpers;  // they may wait for the claim, so it must end first
  const Claim claim(key);
  std::optional<std::string> image = loaded_kernel(key);
  if (!image) image = cache.find(key);
  if (!image) {
    helpers.emplace(architecture);
    note_missing_kernel();
    image = run_nvrtc(source, target);
    cache.keep(key, *image);
  }
  offer_to_kernel_file(key, [&] { return *image; });
  return *std::move(image);
}

BackgroundCompile::BackgroundCompile(Work work)
    : work_(std::move(work)), outer_(std::exchange(background_work, &work_)) {}

BackgroundCompile::~BackgroundCompile() { background_work = outer_; }

}  // namespace convscope
