// Made-up tensors for one problem, and the one result check that every algorithm faces.
#pragma once

#include <vector>

#include "core/kernels.h"
#include "core/memory.h"
#include "core/runner.h"

namespace convscope {

struct Verdict {
  double error = 0;   // relative L2 distance from the float64 reference, over the samples
  std::string fault;  // empty if the result is right

  Json to_json() const;
};

class Harness {
 public:
  Harness(const Problem& problem, Place place);

  const Place& place() const { return place_; }
  Pointers data() const;
  void* workspace(size_t bytes);  // valid until a larger one is asked for
  void release_workspace() { workspace_ = {}; }

  // Runs it once, between guard bytes, and judges what it wrote.
  Verdict check_runner(const Runner& runner, cudnnHandle_t handle);
  // Judges a result made from data() by other means. It must be packed in the problem's layout.
  Verdict check_result(void* result);

 private:
  kernels::Tensor tensor(Role role, void* data) const;
  kernels::Convolution convolution() const;
  void compute_reference();

  Problem problem_;
  Place place_;
  std::array<GuardedBuffer, 3> buffers_;
  GuardedBuffer workspace_;
  std::vector<double> reference_;
};

}  // namespace convscope
