#include "algorithms/ahead.h"

#include <mutex>
#include <unordered_set>

#include "algorithms/route_algorithm.h"
#include "core/errors.h"
#include "gpu/compiler.h"
#include "gpu/launcher.h"
#include "kernels/common/bias_kernels.h"
#include "kernels/common/sources.h"
#include "kernels/common/transpose_kernels.h"
#include "kernels/implicit_gemm/implicit_gemm_kernels.h"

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

// All that these routes may launch for this problem.
std::vector<std::string> sources_of(const Problem& problem, const std::vector<std::string>& routes,
                                    int architecture) {
  const auto seen = as_route_sees(problem);
  if (!seen) return {};
  const auto takes = [&](const char* route) {
    return std::ranges::count(routes, route) && all_routes().at(route).applies(*seen) &&
           all_routes().at(route).first_architecture <= architecture;
  };
  std::vector<std::string> sources;
  const auto add = [&](auto source, std::initializer_list<const char*> kernels) {
    for (const char* kernel : kernels) sources.push_back(source(kernel, problem.dtype));
  };
  using namespace elements;
  using namespace implicit_gemm;
  if (problem.has_bias() && problem.result() == kWeight) {
    add(layout_or_bias_source, {SumPlanes::kName, SumColumns::kName, FinishSums::kName});
  } else if (problem.has_bias()) {
    add(layout_or_bias_source, {AddBias::kName});
  }
  if (takes("relayout") || takes("pad_channels") || takes("implicit_gemm")) {
    add(layout_or_bias_source, {ToContiguous::kName, ToChannelsLast::kName});
  }
  if (takes("implicit_gemm")) {
    if (problem.dtype != DType::Float32) add(implicit_gemm_source, {kLargeKernel});
    add(implicit_gemm_source, {kMediumKernel, kNarrowKernel, kSmallKernel});
  }
  for (const bool any_size : {false, true}) {
    if (!takes(any_size ? "direct_any_size" : "direct")) continue;
    sources.push_back(direct_source(*seen, *direct::program_for(*seen, any_size)));
  }
  return sources;
}

}  // namespace

void compile_ahead(const Problem& problem, bool any_size_too, int architecture) {
  compile_once(core_source(), architecture);
  std::vector<std::string> routes = {"relayout", "implicit_gemm", "direct"};
  if (any_size_too) routes.push_back("direct_any_size");
  for (const std::string& source : sources_of(problem, routes, architecture)) {
    compile_once(source, architecture);
  }
}

void compile_ahead_for(const Problem& problem, const AlgorithmId& id, int architecture,
                       const std::stop_token& stop) {
  for (const std::string& source : sources_of(problem, id.routes, architecture)) {
    if (!stop.stop_requested()) compile_once(source, architecture);
  }
}

}  // namespace convscope
