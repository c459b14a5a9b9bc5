#include "kernels/common/phased.h"

#include <map>
#include <mutex>

namespace convscope {

Kernel typed_kernel(Source source, const char* name, const at::Tensor& like) {
  static std::mutex mutex;
  static auto& known = *new std::map<std::tuple<std::string_view, int, DType>, Kernel>;
  const DType dtype = dtype_of(like).value();
  const std::tuple<std::string_view, int, DType> key(name, like.get_device(), dtype);
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  return known[key] = Module(source(name, dtype))[name];
}

}  // namespace convscope
