#include "algorithms/ahead.h"

#include <mutex>
#include <unordered_set>

#include "algorithms/route_algorithm.h"
#include "core/compiler.h"
#include "core/errors.h"
#include "routes/sources.h"

namespace convscope {
namespace {

void compile_once(const std::string& source, int architecture) {
  static std::mutex mutex;
  static auto& begun = *new std::unordered_set<size_t>;
  {
    const std::lock_guard lock(mutex);
    if (!begun.insert(std::hash<std::string>()(source)).second) return;
  }
  try {
    compile_kernels(source, architecture);
  } catch (const Refused&) {
  }
}

}  // namespace

void compile_ahead(const Problem& problem, bool any_size_too, int architecture) {
  compile_once(layout_and_bias_source(problem.dtype), architecture);
  if (problem.dtype != DType::Float64)
    compile_once(implicit_gemm_source(problem.dtype), architecture);
  const auto seen = as_route_sees(problem);
  for (int any_size = 0; seen && any_size <= any_size_too; ++any_size) {
    if (const auto program = direct::program_for(*seen, any_size)) {
      compile_once(direct_source(*seen, *program), architecture);
    }
  }
}

}  // namespace convscope
