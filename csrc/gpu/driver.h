// The driver is loaded on first use, so that everything else works on a machine without one.
#pragma once

#include <dlfcn.h>

#include <string>

namespace convscope {

// Throws a Failure if it is missing or fails. The argument types must be exactly the function's.
template <class Failure>
class DriverFunction {
 public:
  explicit DriverFunction(const char* name) : name_(name) {
    void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    function_ = driver ? dlsym(driver, name) : nullptr;
  }

  template <class... Arguments>
  void operator()(Arguments... arguments) const {
    if (!function_) throw Failure(std::string("the driver is missing, or too old for ") + name_);
    if (const int status = reinterpret_cast<int (*)(Arguments...)>(function_)(arguments...)) {
      throw Failure(std::string(name_) + " failed with CUDA error " + std::to_string(status));
    }
  }

 private:
  const char* name_;
  void* function_;
};

inline constexpr void* kNoPointer = nullptr;  // for an argument, which a bare nullptr is not

}  // namespace convscope
