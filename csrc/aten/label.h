#pragma once

#include <ATen/record_function.h>

#include "core/problem.h"
#include "gpu/nvtx.h"

namespace convscope {

// Names a stretch of work for Nsight Systems and for torch.profiler.
class ProfilerLabel {
 public:
  ProfilerLabel(const std::string& layer, const Problem& problem, const std::string& algorithm)
      : text_((layer.empty() ? "" : layer + " ") + name_of(problem.pass) + " " + algorithm),
        range_(text_) {
    if (scope_.isActive()) scope_.before(text_.c_str());
  }

 private:
  std::string text_;
  NvtxRange range_;
  at::RecordFunction scope_{at::RecordScope::USER_SCOPE};
};

// python/convscope/traces reads these names.
constexpr const char *kCallMark = "convscope::call", *kReplayMark = "convscope::replay ";
inline std::string row_mark(size_t row, Pass pass, bool was_tuned) {
  return "convscope::row " + std::to_string(row) + " " + name_of(pass) +
         (was_tuned ? " tuned" : "");
}

// A stretch that torch.profiler shows as an operator, and so links its kernels to.
class TraceMark {
 public:
  explicit TraceMark(std::string name) : name_(std::move(name)) {
    if (scope_.isActive()) scope_.before(name_.c_str());
  }

 private:
  std::string name_;
  at::RecordFunction scope_{at::RecordScope::FUNCTION};
};

}  // namespace convscope
