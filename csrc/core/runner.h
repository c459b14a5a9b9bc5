#pragma once

#include <cudnn.h>

#include "core/ids.h"
#include "core/problem.h"

namespace convscope {

// A cuDNN algorithm made ready for one problem. One thread at a time may use it.
class Runner {
 public:
  virtual ~Runner() = default;

  // Queues the work on the handle's stream. Throws Refused if cuDNN declines at this late stage.
  virtual void run(cudnnHandle_t handle, const Pointers& data, void* workspace) const = 0;

  AlgorithmId id;
  Notes notes = 0;
  int64_t workspace_bytes = 0;
};

}  // namespace convscope
