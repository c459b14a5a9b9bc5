#include "gpu/launcher.h"

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <string>

#include "core/errors.h"
#include "gpu/compiler.h"

namespace convscope {
namespace {

// The driver is loaded on first use, so that everything else works on a machine without one.
class DriverCall {
 public:
  explicit DriverCall(const char* name) : name_(name) {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    function_ = driver ? dlsym(driver, name) : nullptr;
    if (!function_) throw DeviceFault(std::string("cannot load ") + name + " from libcuda.so.1");
  }

  template <class... Arguments>
  void operator()(int device, Arguments... arguments) const {
    check(cudaSetDevice(device), "selecting the device");  // gives a new thread its context
    if (const int status = reinterpret_cast<int (*)(Arguments...)>(function_)(arguments...)) {
      throw DeviceFault(std::string(name_) + " failed with CUDA error " + std::to_string(status));
    }
  }

 private:
  const char* name_;
  void* function_;
};

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  return device;
}

}  // namespace

void Kernel::launch(unsigned blocks, unsigned threads, cudaStream_t stream,
                    void** arguments) const {
  static const DriverCall launch_kernel("cuLaunchKernel");
  launch_kernel(device_, function_, blocks, 1u, 1u, threads, 1u, 1u, shared_bytes_, stream,
                arguments, static_cast<void**>(nullptr));
}

int Kernel::blocks_at_once(int threads) const {
  static const DriverCall occupancy("cuOccupancyMaxActiveBlocksPerMultiprocessor");
  int blocks = 0;
  occupancy(device_, &blocks, function_, threads, size_t{0});
  return blocks * device_attribute(cudaDevAttrMultiProcessorCount);
}

Module::Module(const std::string& source) : device_(current_device()) {
  static const DriverCall load("cuModuleLoadData");
  load(device_, &module_, compile_kernels(source, current_architecture()).data());
}

Kernel Module::operator[](const char* name) const {
  static const DriverCall get_function("cuModuleGetFunction");
  void* function = nullptr;
  get_function(device_, &function, module_, name);
  return {function, device_};
}

const char* core_source() {
  return
#include "kernels_source.inc"  // kernels.h as a string, written by the build
      ;
}

Kernel core_kernel(const char* name) {
  static std::mutex mutex;
  static auto& modules = *new std::map<int, Module>;
  const std::lock_guard lock(mutex);
  return modules.try_emplace(current_device(), core_source()).first->second[name];
}

int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "reading a device attribute");
  return value;
}

int current_architecture() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}

}  // namespace convscope
