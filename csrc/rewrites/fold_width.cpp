// Takes neighbouring columns as further channels, which in channels-last moves no data. The filter
// becomes a banded matrix, whose zeros cost less than a tensor core's idle lanes did.
#include "kernels/common/route.h"

namespace convscope::fold_width {

constexpr int64_t kEnoughChannels = 64, kMostChannels = 256, kMostColumns = 8;

// Output columns in one fold. The input's fold is that many strides.
int64_t columns_folded(const Problem& p) {
  const int axis = p.rank + 1;
  const int64_t stride = p.stride[p.rank - 1], outputs = p.shape(kOutput)[axis];
  const auto [fewer, more] = std::minmax({p.weight[0], p.weight[1] * stride});
  int64_t count = 1;
  while (count < kMostColumns && count * fewer < kEnoughChannels &&
         2 * count * more <= kMostChannels && outputs % (2 * count) == 0 &&
         p.input[axis] % (2 * count * stride) == 0) {
    count *= 2;
  }
  return count;
}

Problem inner(const Problem& p) {
  const int last = p.rank - 1, axis = last + 2;
  const int64_t count = columns_folded(p), fold = count * p.stride[last];
  const int64_t outputs = p.shape(kOutput)[axis] / count;
  const int64_t reach =
      (count - 1) * p.stride[last] + (p.weight[axis] - 1) * p.dilation[last] - p.padding[last];
  Problem q = p;
  q.input[1] = q.weight[1] = p.weight[1] * fold;
  q.weight[0] *= count;
  q.input[axis] /= fold;
  q.stride[last] = q.dilation[last] = 1;
  // Enough for both ends. The filter then has the length that gives the right output.
  q.padding[last] = std::max(pieces_of(p.padding[last], fold),
                             std::max<int64_t>(reach, 0) / fold + outputs - q.input[axis]);
  q.weight[axis] = q.input[axis] + 2 * q.padding[last] - outputs + 1;
  return q;
}

bool applies(const Problem& p) {
  // Wide dilation would make the filter mostly zeros.
  return p.channels_last && p.groups == 1 && columns_folded(p) > 1 &&
         inner(p).weight[p.rank + 1] <= p.weight[p.rank + 1] + 2;
}

// A view of the wide filter with one copy of the layer's filter for each column of a fold.
at::Tensor bands(const Problem& p, const Problem& q, const at::Tensor& wide) {
  const int last = p.rank - 1;
  const int64_t count = q.weight[0] / p.weight[0], channels = p.weight[1];
  Shape sizes = p.shape(kWeight), strides = q.strides(kWeight);
  strides.back() = p.dilation[last] * channels;
  sizes.insert(sizes.begin(), count);
  strides.insert(strides.begin(), p.weight[0] * strides[0] + p.stride[last] * channels);
  return wide.as_strided(
      sizes, strides,
      wide.storage_offset() + q.padding[last] * q.weight[1] - p.padding[last] * channels);
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* algorithm) {
  const Problem q = inner(p);
  Tensors folded;
  for (Role role : p.operands()) {
    if (role == kWeight) {
      folded[role] = empty_for(q, role, t[role].options()).zero_();
      bands(p, q, folded[role]).copy_(t[role]);
    } else {
      folded[role] = packed(t[role], true).as_strided(q.shape(role), q.strides(role));
    }
  }
  const at::Tensor result = algorithm->run(folded);
  if (p.result() == kWeight) return bands(p, q, result).sum(0);
  return result.as_strided(p.shape(p.result()), p.strides(p.result()));
}

Route route() {
  return {.needs =
              "channels-last, one group, under 64 channels on one side, even widths, and little "
              "dilation",
          // Zero times a neighbour's NaN is NaN.
          .notes = [](const Problem& p) { return p.result() == kWeight ? 0 : kSpreadsNonFinite; },
          .applies = applies,
          .inner = inner,
          .run = run};
}

}  // namespace convscope::fold_width
