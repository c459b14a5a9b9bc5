#include "routes/ahead.h"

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

void compile_ahead(const Problem& problem, int architecture) {
  compile_once(layout_and_bias_source(problem.dtype), architecture);
  const auto seen = as_route_sees(problem);
  if (const auto program = seen ? direct::program_for(*seen, false) : std::nullopt) {
    compile_once(direct_source(*seen, *program), architecture);
  }
}

}  // namespace convscope
