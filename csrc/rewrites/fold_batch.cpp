// Stacks several samples' channels under a block-diagonal filter, for layers with too few channels
// to fill a tensor core. The extra products are with zeros, and cost less than the idle lanes did.
#include "kernels/common/route.h"

namespace convscope::fold_batch {

constexpr int64_t kMostChannels = 64, kMostSamples = 16;

int64_t samples_folded(const Problem& p) {
  int64_t count = std::min(kMostSamples, kMostChannels / std::max(p.weight[0], p.weight[1]));
  while (count > 1 && p.input[0] % count) --count;
  return count;
}

Problem inner(const Problem& p) {
  const int64_t count = samples_folded(p);
  Problem q = p;
  q.input[0] /= count;
  q.input[1] *= count;
  q.weight[0] *= count;
  q.weight[1] *= count;
  q.channels_last = false;  // in which folding moves no data
  return q;
}

// A view of the wide filter's diagonal blocks, with the block as the last axis.
at::Tensor blocks(const Problem& p, const at::Tensor& wide) {
  return wide.unflatten(1, {-1, p.weight[1]}).unflatten(0, {-1, p.weight[0]}).diagonal(0, 0, 2);
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* algorithm) {
  const Problem q = inner(p);
  Tensors folded;
  for (Role role : p.operands()) {
    if (role == kWeight) {
      folded[role] = t[role].new_zeros(q.shape(role));
      blocks(p, folded[role]).copy_(t[role].unsqueeze(-1));
    } else {
      folded[role] = t[role].reshape(q.shape(role));
    }
  }
  const at::Tensor result = algorithm->run(folded);
  return p.result() == kWeight ? blocks(p, result).sum(-1) : result.reshape(p.shape(p.result()));
}

Route route() {
  return {.needs = "one group, 16 channels or fewer, and a batch that divides into fours or more",
          // Zero times a neighbour's NaN is NaN. The filter's gradient sums over samples anyway.
          .notes = [](const Problem& p) { return p.result() == kWeight ? 0 : kSpreadsNonFinite; },
          .applies = [](const Problem& p) { return p.groups == 1 && samples_folded(p) >= 4; },
          .inner = inner,
          .run = run};
}

}  // namespace convscope::fold_batch
