// A route for test_new_route.py: a 1x1 forward, a tile of filters at a time.
#include <ATen/ops/cat.h>
#include <ATen/ops/matmul.h>

#include "kernels/common/route.h"

namespace convscope::filter_tiles {

bool applies(const Problem& p) {
  for (int i = 0; i < p.rank; ++i) {
    if (p.weight[i + 2] > 1 || p.stride[i] > 1 || p.padding[i]) return false;
  }
  return p.pass == Pass::Forward && p.groups == 1;
}

std::vector<Parameters> configs(const Problem& p, const GpuLimits&) {
  const Parameters narrow = {{"filters", 2}}, wide = {{"filters", 8}};
  return p.weight[0] >= 8 ? std::vector{wide, narrow} : std::vector{narrow, wide};
}

Route::Run configured(const Problem&, const Parameters& parameters, const GpuLimits&) {
  const int filters = values_of(parameters, {"filters"})[0];
  if (filters != 2 && filters != 8) throw Refused("a tile has 2 or 8 filters");
  return [filters](const Problem&, const Tensors& t, const Algorithm*) {
    std::vector<at::Tensor> tiles;
    for (const at::Tensor& tile : t[kWeight].flatten(1).split(filters)) {
      tiles.push_back(at::matmul(t[kInput].movedim(1, -1), tile.t()));
    }
    return at::cat(tiles, -1).movedim(-1, 1);
  };
}

Sources sources(const Problem&, const Parameters& parameters) {
  return {c10::str("constexpr int kFilters = ", values_of(parameters, {"filters"})[0], ";\n") +
#include "filter_tiles_kernels_source.inc"
  };
}

Route route() {
  return {.needs = "a plain 1x1 forward",
          .applies = applies,
          .configs = configs,
          .configured = configured,
          .sources = sources};
}

}  // namespace convscope::filter_tiles
