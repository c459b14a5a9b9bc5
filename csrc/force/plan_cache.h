// This thread's prepared algorithms. cuDNN's plans must not be used by two threads at once.
#pragma once

#include "aten/algorithm.h"

namespace convscope {

struct Prepared {
  std::shared_ptr<const Algorithm> algorithm;  // null if the request was refused
  std::string refusal;
  bool overruled = false;  // an inner ban set the requested algorithm aside
};

// The least recently used entries are dropped, so a pointer is good until the next call only.
const Prepared* find_prepared(const std::string& key);
void store_prepared(const std::string& key, Prepared prepared);

// For a plan that a CUDA graph has captured: the graph may need its kernels for ever.
void keep_for_ever(std::shared_ptr<const Algorithm> algorithm);

}  // namespace convscope
