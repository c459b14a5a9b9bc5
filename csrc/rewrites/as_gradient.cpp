// A forward whose filter is far larger than its output, as a backward_filter: the channels become
// the batch, and the filter becomes the output's gradient. PyTorch's double backward, which every
// gradient penalty needs, makes such forwards. Their few, long sums leave most of a GPU idle, while
// the kernels for backward_filter are made to split them.
#include "kernels/common/route.h"

namespace convscope::as_gradient {

constexpr int64_t kFewestTapsForEachPixel = 4;  // of the output

Problem swapped(const Problem& p) {
  const Shape output = p.shape(kOutput);
  Problem q = p;
  q.pass = Pass::BackwardFilter;
  std::swap(q.input[0], q.input[1]);
  std::swap(q.stride, q.dilation);
  q.weight[1] = p.input[0];
  std::copy(output.begin() + 2, output.end(), q.weight.begin() + 2);
  return q;
}

bool applies(const Problem& p) {
  if (p.pass != Pass::Forward || p.groups > 1) return false;
  const int64_t taps = p.elements(kWeight) / p.weight[0] / p.weight[1];
  const int64_t pixels = p.elements(kOutput) / p.weight[0] / p.input[0];
  // A stride that leaves columns over would ask for a longer filter.
  const Shape met = swapped(p).shape(kOutput);
  return taps >= kFewestTapsForEachPixel * pixels &&
         std::equal(met.begin() + 2, met.end(), p.weight.begin() + 2);
}

at::Tensor run(const Problem&, const Tensors& t, const Algorithm* algorithm) {
  Tensors moved;
  moved[kInput] = t[kInput].transpose(0, 1);
  moved[kOutput] = t[kWeight].transpose(0, 1);
  return algorithm->run(moved).transpose(0, 1);
}

Route route() {
  return {
      .needs = "a forward with one group, whose filter has 4 or more taps for each output pixel",
      .applies = applies,
      .inner = swapped,
      .run = run};
}

}  // namespace convscope::as_gradient
