#include "routes/phased.h"

#include <map>
#include <mutex>

#include "routes/sources.h"

namespace convscope {

Kernel phased_kernel(const char* name, const at::Tensor& like) {
  struct Loaded {
    Module module;
    std::map<const char*, Kernel> kernels = {};
  };
  static std::mutex mutex;
  static auto& known = *new std::map<std::pair<int, DType>, Loaded>;
  const std::pair<int, DType> key(like.get_device(), dtype_of(like).value());
  const std::lock_guard lock(mutex);
  if (!known.contains(key)) known.emplace(key, Loaded{Module(layout_and_bias_source(key.second))});
  auto& [module, kernels] = known.at(key);
  if (!kernels.contains(name)) kernels[name] = module[name];
  return kernels[name];
}

}  // namespace convscope
