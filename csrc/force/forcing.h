// Carries out a decision on the user's tensors.
#pragma once

#include "aten/algorithm.h"
#include "force/decision.h"

namespace convscope {

// `tensors` have the layer's own rank, and the result is put in its place among them. That place is
// left undefined if PyTorch is to run the pass; the outcome then only says why. With a `label`,
// profilers see the call named. Throws if the decision cannot be carried out and its rule does not
// allow falling back. A nearby pick never throws: it is declined, and chosen by nobody.
std::shared_ptr<const Outcome> carry_out(const Decision& decision, const CallContext& context,
                                         const Call& call, Tensors& tensors,
                                         const std::optional<std::string>& label);

}  // namespace convscope
