#include "algorithms/ahead.h"

#include <mutex>
#include <unordered_set>

#include "algorithms/registry.h"
#include "algorithms/route_algorithm.h"
#include "check/live_check.h"
#include "check/reference.h"
#include "gpu/compiler.h"
#include "gpu/timer.h"
#include "kernels/common/bias.h"
#include "kernels/common/layouts.h"

namespace convscope {
namespace {

void compile_once(const std::string& source, int architecture) {
  static std::mutex mutex;
  static auto& begun = *new std::unordered_set<size_t>;
  {
    const std::lock_guard lock(mutex);
    if (!begun.insert(std::hash<std::string>()(source) + architecture).second) return;
  }
  try {
    compile_kernels(source, architecture);
  } catch (const Refused&) {
  }
}

void compile_each(const Sources& sources, int architecture, const std::stop_token& stop = {}) {
  for (const std::string& source : sources) {
    if (!stop.stop_requested()) compile_once(source, architecture);
  }
}

}  // namespace

void compile_ahead(const Problem& problem, size_t configs, const std::vector<std::string>& without,
                   int device) {
  const GpuLimits gpu = gpu_limits(device);
  compile_each({timer_source(), reference_source()}, gpu.architecture);
  const auto seen = as_route_sees(problem);
  if (!seen) return;
  compile_each(bias_sources(problem), gpu.architecture);
  for (const auto& [name, route] : registry().routes) {
    if (std::ranges::count(without, name) || route.unmet_need(*seen, gpu.architecture)) continue;
    const std::vector<Parameters> all = route.configs(*seen, gpu);
    for (size_t i = 0; i < std::min(configs, all.size()); ++i) {
      compile_each(route.sources(*seen, all[i]), gpu.architecture);
    }
  }
}

void compile_ahead_for(const Problem& problem, const AlgorithmId& id, int architecture,
                       const std::stop_token& stop) {
  auto seen = as_route_sees(problem);
  if (!seen) return;
  compile_each(bias_sources(problem), architecture, stop);
  for (const auto& [name, parameters] : id.routes) {
    const auto found = registry().routes.find(name);
    if (found == registry().routes.end()) return;
    const Route& route = found->second;
    if (route.unmet_need(*seen, architecture)) return;
    try {
      compile_each(route.sources(*seen, parameters), architecture, stop);
    } catch (const Refused&) {  // a bare name, or parameters that are not the route's
    }
    if (route.inner) seen = inner_problem(route, *seen);
  }
}

void compile_support(DType dtype, int architecture) {
  compile_each(transpose_sources(dtype), architecture);
  compile_each({reference_source(), live_check_source()}, architecture);
}

}  // namespace convscope
