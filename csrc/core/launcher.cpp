#include "core/launcher.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <map>
#include <mutex>
#include <string>

#include "core/errors.h"

namespace convscope {
namespace {

constexpr const char* kKernelSource =
#include "kernels_source.inc"  // kernels.h as a string, written by the build
    ;

// The driver is loaded on first use, so that everything else works on a machine without one.
template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw DeviceFault(std::string("cannot load ") + name + " from libcuda.so.1");
  if (const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...)) {
    throw DeviceFault(std::string(name) + " failed with CUDA error " + std::to_string(status));
  }
}

std::string compile_kernels() {
  const std::string architecture = "-arch=sm_" + std::to_string(current_architecture());
  const char* options[] = {architecture.c_str(), "-std=c++17"};
  nvrtcProgram program = nullptr;
  nvrtcResult status =
      nvrtcCreateProgram(&program, kKernelSource, "kernels.h", 0, nullptr, nullptr);
  if (status == NVRTC_SUCCESS) status = nvrtcCompileProgram(program, 2, options);
  const bool compiled = status == NVRTC_SUCCESS;
  size_t size = 0;
  (compiled ? nvrtcGetCUBINSize : nvrtcGetProgramLogSize)(program, &size);
  std::string output(size, '\0');
  (compiled ? nvrtcGetCUBIN : nvrtcGetProgramLog)(program, output.data());
  nvrtcDestroyProgram(&program);
  if (!compiled) {
    throw DeviceFault(std::string("NVRTC: ") + nvrtcGetErrorString(status) + ": " + output.c_str());
  }
  return output;
}

void* module_for_current_device() {
  static std::mutex mutex;
  static auto& modules = *new std::map<int, void*>;  // kept for the life of the process
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  check(cudaSetDevice(device), "selecting the device");  // gives a new thread its context
  const std::lock_guard lock(mutex);
  void*& module = modules[device];
  if (!module) call_driver("cuModuleLoadData", &module, compile_kernels().data());
  return module;
}

}  // namespace

void launch_untyped(const char* kernel, unsigned blocks, unsigned threads, cudaStream_t stream,
                    void** arguments) {
  void* function = nullptr;
  call_driver("cuModuleGetFunction", &function, module_for_current_device(), kernel);
  call_driver("cuLaunchKernel", function, blocks, 1u, 1u, threads, 1u, 1u, 0u, stream, arguments,
              static_cast<void**>(nullptr));
}

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), "finding the device");
  check(cudaDeviceGetAttribute(&value, attribute, device), "reading a device attribute");
  return value;
}

int current_architecture() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}

}  // namespace convscope
