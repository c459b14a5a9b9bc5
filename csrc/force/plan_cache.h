// This thread's prepared algorithms. cuDNN's plans must not be used by two threads at once.
#pragma once

#include <bit>

#include "aten/algorithm.h"
#include "record/outcome.h"

namespace convscope {

struct CachedPlan {
  std::shared_ptr<const Algorithm> algorithm;  // null if the request was refused
  std::shared_ptr<const Outcome> outcome;
  Serial last_rule = 0;  // the block that last ran it, and so has had its warnings

  // A refusal that may have been one bad moment is tried again, after twice as many calls each
  // time. So it cannot switch a pick off for good, nor cost a failed build at every call.
  bool may_pass = false;
  int64_t calls = 0;
  bool due_for_retry() { return std::has_single_bit(static_cast<uint64_t>(++calls)); }
};

// The least recently used entries are dropped, so a pointer is good until the next store only.
CachedPlan* find_plan(const std::string& key);
void store_plan(const std::string& key, CachedPlan plan);

// For a plan that a CUDA graph has captured: the graph may need its kernels for ever.
void keep_for_ever(std::shared_ptr<const Algorithm> algorithm);

}  // namespace convscope
