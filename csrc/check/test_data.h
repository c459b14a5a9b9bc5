// Made-up tensors for one problem, and the trials on them that every algorithm faces.
#pragma once

#include <map>

#include "check/reference.h"
#include "core/runner.h"

namespace convscope {

class TestData {
 public:
  // What one run left behind.
  struct Product {
    const void* result;    // packed in the problem's layout, and valid until the next run
    std::string trespass;  // which guard bytes it broke, in words; empty if none
  };
  // Computes the result from data(), into memory that it has first filled with NaN. A bias's
  // gradient goes into data() itself.
  using Run = std::function<Product()>;

  TestData(const Problem& problem, Place place);

  const Place& place() const { return place_; }
  Pointers data() const;          // outside a check, the operands hold noise
  void* workspace(size_t bytes);  // valid until a larger one is asked for
  void release_workspace() { workspace_ = {}; }

  // A cuDNN algorithm, between guard bytes.
  Run guarded(const Runner& runner, cudnnHandle_t handle);

  // Runs it once on each kind of data. An algorithm that is right on finite numbers and loses
  // others is not called wrong, since PyTorch picks some itself: it gets kLosesNonFinite.
  TestResult check(const Run& run);
  bool loses_non_finite(const Run& run);
  // `work` may overwrite the operands. They hold noise again afterwards.
  void with_other_data(const std::function<void()>& work);

 private:
  enum class Data {
    Noise,      // centred on zero, so that errors have nothing to hide behind
    Lifelike,   // with a mean, as after a ReLU, so that a sum kept in too few bits stalls
    NonFinite,  // makes every result -Inf, +Inf or NaN
  };

  kernels::Pattern pattern(Data data, Role role) const;
  void fill(Data data);
  TestResult trial(Data data, const Run& run);
  const Reference* prepare_bias_gradient(Data data);  // null if this trial has none to judge

  Problem problem_;
  Place place_;
  std::array<GuardedBuffer, 4> buffers_;
  GuardedBuffer workspace_;
  std::map<Data, Reference> references_, bias_references_;
};

}  // namespace convscope
