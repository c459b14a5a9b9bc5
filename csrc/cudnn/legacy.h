// cuDNN's legacy API: the named algorithms, and its get and find calls. All need a real GPU.
#pragma once

#include <memory>
#include <optional>

#include "core/operation.h"
#include "core/runner.h"

namespace convscope {

// Written `legacy:NAME`, with `+MATH` unless the math type is the problem's plain one:
// cuDNN's default, or FMA for float32 without TF32.
struct LegacyChoice {
  int algorithm = 0;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;

  static LegacyChoice named(const Problem& problem, const AlgorithmId& id);  // throws Refused
  static std::vector<LegacyChoice> all(const Problem& problem);              // with plain math
  // The one that PyTorch's legacy mode takes unasked when determinism is on.
  static LegacyChoice usual(const Problem& problem);
  AlgorithmId id(const Problem& problem) const;
  Notes notes(const Problem& problem) const;
};

struct LegacyResult {
  LegacyChoice choice;
  cudnnStatus_t status;
  float milliseconds;  // cuDNN's own figure, from a find call
  size_t workspace_bytes;
};

template <class Perf>
std::vector<LegacyResult> legacy_results(const Perf* results, int count) {
  std::vector<LegacyResult> converted;
  for (const Perf* r = results; r < results + count; ++r) {
    converted.push_back({{r->algo, r->mathType}, r->status, r->time, r->memory});
  }
  return converted;
}

// cudnnGet*Algorithm_v7 and cudnnFind*AlgorithmEx, in cuDNN's order. Find overwrites the result.
std::vector<LegacyResult> legacy_get(cudnnHandle_t handle, const Problem& problem);
std::vector<LegacyResult> legacy_find(cudnnHandle_t handle, const Problem& problem,
                                      const Pointers& data, void* workspace, size_t bytes);

std::unique_ptr<Runner> make_legacy_runner(cudnnHandle_t handle, const Problem& problem,
                                           LegacyChoice choice);

}  // namespace convscope
