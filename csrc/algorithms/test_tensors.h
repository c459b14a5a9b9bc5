// The test data, for algorithms that work on ATen tensors. The device must be current.
#pragma once

#include "aten/algorithm.h"
#include "check/live_check.h"
#include "check/test_data.h"

namespace convscope {

class TestTensors {
 public:
  TestTensors(const Problem& problem, int device);

  TestData& test_data() { return test_data_; }
  const Tensors& tensors() const { return tensors_; }

  // These throw Refused if it does not run.
  TestResult check(const Algorithm& algorithm);
  bool loses_non_finite(const Algorithm& algorithm);
  Finding replay(const Algorithm& algorithm, const std::array<std::string_view, 2>& operands);
  // Runs it once on the made-up tensors. With no bias, cuDNN algorithms allocate nothing.
  std::function<void()> launcher(const Algorithm& algorithm);

 private:
  const Runner* whole_runner(const Algorithm& algorithm) const;  // if nothing else has to run
  TestData::Run watched(const Algorithm& algorithm);

  Problem problem_;  // lifted
  TestData test_data_;
  Tensors tensors_;
};

}  // namespace convscope
