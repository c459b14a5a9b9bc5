// One row of a picks file. python/convscope/picks/file.py says what each field is.
#pragma once

#include "core/ids.h"
#include "core/problem.h"

namespace convscope {

struct Pick {
  bool serves(const std::string* name) const { return !layer || (name && *name == *layer); }

  Problem problem;
  Selector selector;
  std::optional<std::string> layer;
  std::optional<Selector> any_size;  // `stand_in` in the file
  std::string heuristic;
  double time_us = 0, heuristic_us = 0;  // zero if not measured
  bool any_batch = false;  // it holds at every batch size and address, so a sample's bits do too
  std::vector<decltype(Problem::input)> sizes;
  // What its tune kept to.
  std::optional<int64_t> max_workspace;
  bool may_spread_nan = false;
};

// TF32 means nothing to other types.
inline Problem pick_key(Problem problem) {
  if (problem.dtype != DType::Float32) problem.allow_tf32 = true;
  return problem;
}

}  // namespace convscope
