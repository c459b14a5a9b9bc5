// Runs the convolution in equal pieces, along the batch or the longest spatial axis, to fit a
// workspace cap or 32-bit indexing.
//
// Along the batch, the last piece is filled up with zeros. In space it steps back over the piece
// before it instead: outputs that do not exist would meet real inputs, and carry their NaN.
#include "kernels/common/route.h"
#include "kernels/common/window.h"

namespace convscope::split {

struct Cut {
  int64_t dim;
  int64_t output_length, input_length;  // of a piece
  int64_t stride, padding;
};

Cut plan_cut(const Problem& p, bool along_batch, int64_t pieces) {
  const Shape output = p.shape(kOutput);
  const int64_t dim =
      along_batch ? 0 : std::max_element(output.begin() + 2, output.end()) - output.begin();
  const int64_t length = pieces_of(output[dim], pieces);
  if (along_batch) return {0, length, length, 1, 0};
  const int64_t i = dim - 2, span = p.dilation[i] * (p.weight[dim] - 1) + 1;
  return {dim, length, (length - 1) * p.stride[i] + span, p.stride[i], p.padding[i]};
}

Problem piece_of(Problem p, const Cut& cut) {
  p.input[cut.dim] = cut.input_length;
  if (cut.dim) p.padding[cut.dim - 2] = 0;  // each piece brings its own margin
  return p;
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm& algorithm, const Cut& cut) {
  const Role role = p.result();
  const at::TensorOptions options = options_of(p, t);
  const bool sums = role == kWeight || (role == kInput && cut.dim != 0);
  const bool wide = role == kWeight && size_of(p.dtype) == 2;  // many pieces would lose digits
  at::Tensor result = empty_for(p, role, wide ? options.dtype(at::kFloat) : options);
  if (sums) result.zero_();

  const int64_t outputs = p.shape(kOutput)[cut.dim];
  for (int64_t done = 0; done < outputs; done += cut.output_length) {
    const int64_t start = cut.dim ? std::min(done, outputs - cut.output_length) : done;
    const std::array<Extent, 3> extents = {
        Extent{cut.dim, start * cut.stride - cut.padding, cut.input_length},
        Extent{0, 0, p.weight[0]}, Extent{cut.dim, start, cut.output_length}};
    Tensors pieces;
    for (Role operand : p.operands()) {
      // A gradient that an earlier piece has counted reads as zero.
      pieces[operand] = operand == kOutput
                            ? window(t[kOutput].narrow(cut.dim, done, outputs - done),
                                     {{cut.dim, start - done, cut.output_length}})
                            : window(t[operand], {extents[operand]});
    }

    const auto [dim, first, length] = extents[role];
    const int64_t from = std::max<int64_t>(first, 0),
                  to = std::min(first + length, result.size(dim));
    if (from >= to) continue;  // it lies wholly in the padding
    const at::Tensor part = algorithm.run(pieces).narrow(dim, from - first, to - from);
    const at::Tensor target = result.narrow(dim, from, to - from);
    sums ? target.add_(part) : target.copy_(part);
  }
  return result.to(options.dtype());
}

Route route_for(bool along_batch, int pieces) {
  const auto cut = [=](const Problem& p) { return plan_cut(p, along_batch, pieces); };
  return {.needs = c10::str(along_batch ? "a batch" : "an output side", " of at least ", pieces),
          .applies = [=](const Problem& p) { return p.shape(kOutput)[cut(p).dim] >= pieces; },
          .inner = [=](const Problem& p) { return piece_of(p, cut(p)); },
          .run = [=](const Problem& p, const Tensors& t,
                     const Algorithm* inner) { return run(p, t, *inner, cut(p)); }};
}

Route batch(int pieces) { return route_for(true, pieces); }
Route space(int pieces) { return route_for(false, pieces); }

}  // namespace convscope::split
