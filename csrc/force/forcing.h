// Carries out a decision on the user's tensors.
#pragma once

#include "aten/algorithm.h"
#include "force/decision.h"

namespace convscope {

struct Forced {
  at::Tensor result;  // undefined if the call falls back to PyTorch
  std::shared_ptr<const Algorithm> algorithm;
  const char* chosen = "fallback";
  std::string reason;  // for falling back
};

// `tensors` and the result have the layer's own rank. With a `label`, profilers see the call named.
// Throws if the decision cannot be carried out and its rule does not allow falling back.
Forced run_decision(const Decision& decision, const Origin& origin, const Call& call,
                    Tensors tensors, const std::optional<std::string>& label);

}  // namespace convscope
