#include "routes/phased.h"

#include <map>
#include <mutex>

namespace convscope {

Kernel typed_kernel(Source source, const char* name, const at::Tensor& like) {
  struct Loaded {
    Module module;
    std::map<const char*, Kernel> kernels = {};
  };
  static std::mutex mutex;
  static auto& known = *new std::map<std::tuple<uintptr_t, int, DType>, Loaded>;
  const DType dtype = dtype_of(like).value();
  const std::tuple<uintptr_t, int, DType> key(reinterpret_cast<uintptr_t>(source),
                                              like.get_device(), dtype);
  const std::lock_guard lock(mutex);
  if (!known.contains(key)) known.emplace(key, Loaded{Module(source(dtype))});
  auto& [module, kernels] = known.at(key);
  if (!kernels.contains(name)) kernels[name] = module[name];
  return kernels[name];
}

}  // namespace convscope
