// What ran for one pass of one call.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "aten/serial.h"
#include "core/notes.h"

namespace convscope {

struct Trial {
  std::string algorithm;
  int64_t workspace_bytes = 0;
  std::optional<double> microseconds;  // PyTorch's own figure
  bool failed = false;
};

struct Outcome {
  Serial plan = 0;  // one of PyTorch's plans, if it ran by PyTorch's own choice
  std::string backend;
  std::string algorithm;  // empty if unknown
  Notes notes = 0;
  std::optional<int64_t> workspace_bytes;
  std::string chosen;
  std::string reason;  // why the algorithm is unknown, or why a rule was not kept
  std::vector<Trial> trials;
  double tuning_seconds = 0;
  std::string cudnn_json;
};

}  // namespace convscope
