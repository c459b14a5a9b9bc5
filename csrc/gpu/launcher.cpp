#include "gpu/launcher.h"

#include <mutex>
#include <unordered_map>

#include "core/errors.h"
#include "gpu/compiler.h"
#include "gpu/driver.h"

namespace convscope {
namespace {

constexpr size_t kMostModulesOfAKind = 4096;
constexpr int kMostDynamicSharedAttribute = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES

std::mutex modules_mutex;  // never held while compiling, which would hold up every other launch

struct DriverCall : DriverFunction<DeviceFault> {
  using DriverFunction::DriverFunction;

  void operator()(int device, auto... arguments) const {
    check(cudaSetDevice(device), "selecting the device");  // gives a new thread its context
    DriverFunction::operator()(arguments...);
  }
};

int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  return device;
}

}  // namespace

void Kernel::launch(Grid blocks, unsigned threads, cudaStream_t stream, void** arguments) const {
  static const DriverCall launch_kernel("cuLaunchKernel");
  launch_kernel(function_->device, function_->handle, blocks.x, blocks.y, blocks.z, threads, 1u, 1u,
                shared_bytes_, stream, arguments, kNoPointer);
}

Kernel Kernel::with_shared(unsigned bytes) const {
  if (bytes > kPlainSharedBytes) {
    static const DriverCall set_attribute("cuFuncSetAttribute");
    const std::lock_guard lock(modules_mutex);
    if (bytes > function_->shared_allowed) {
      set_attribute(function_->device, function_->handle, kMostDynamicSharedAttribute, int(bytes));
      function_->shared_allowed = bytes;
    }
  }
  Kernel kernel = *this;
  kernel.shared_bytes_ = bytes;
  return kernel;
}

int Kernel::blocks_at_once(int threads) const {
  if (const int known = function_->blocks_at_once) return known;
  static const DriverCall occupancy("cuOccupancyMaxActiveBlocksPerMultiprocessor");
  int blocks = 0;
  occupancy(function_->device, &blocks, function_->handle, threads, size_t{0});
  return function_->blocks_at_once = blocks * device_attribute(cudaDevAttrMultiProcessorCount);
}

const Module& Module::cached(std::string_view kind, std::string variant,
                             const std::function<std::string()>& source) {
  static auto& kinds = *new std::map<std::string_view, std::unordered_map<std::string, Module>>;
  const int device = current_device();
  variant += static_cast<char>(device);
  std::unique_lock lock(modules_mutex);
  auto& modules = kinds[kind];
  auto found = modules.find(variant);
  if (found == modules.end()) {
    if (modules.size() >= kMostModulesOfAKind) {
      throw Refused("this process has compiled its limit of " +
                    std::to_string(kMostModulesOfAKind) + ' ' + std::string(kind) + " kernels");
    }
    lock.unlock();
    static const DriverCall load("cuModuleLoadData");
    Module module;
    module.device_ = device;
    try {
      load(device, &module.handle_, compile_kernels(source(), current_architecture()).data());
    } catch (const Refused& refusal) {
      module.refusal_ = refusal.what();
    }
    lock.lock();
    found = modules.try_emplace(variant, std::move(module)).first;
  }
  if (!found->second.handle_) throw Refused(found->second.refusal_);
  return found->second;
}

Kernel Module::operator[](const char* name) const {
  static const DriverCall get_function("cuModuleGetFunction");
  const std::lock_guard lock(modules_mutex);
  Kernel kernel;
  kernel.function_ = &functions_[name];
  if (!kernel.function_->handle) {
    kernel.function_->device = device_;
    get_function(device_, &kernel.function_->handle, handle_, name);
  }
  return kernel;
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
