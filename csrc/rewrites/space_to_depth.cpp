// Trades stride for channels: each phase of the stride becomes a channel, and the inner convolution
// has stride 1. It gives a stem enough channels for tensor cores, and spares a strided
// backward-data pass, or a transposed layer, from multiplying zeros.
#include "kernels/common/route.h"
#include "kernels/common/window.h"

namespace convscope::space_to_depth {

constexpr int64_t kChannelMultiple = 8;  // what tensor cores load without padding of their own

int64_t phases(const Problem& p) { return p.stride[0] * p.stride[1] * p.stride[2]; }

bool applies(const Problem& p) {
  for (int i = 0; i < p.rank; ++i) {
    if (p.stride[i] > 1 && (p.dilation[i] > 1 || p.weight[i + 2] < p.stride[i])) return false;
  }
  return phases(p) > 1;
}

// A filter that is not a whole number of strides long is filled up with zeros, and zero times a NaN
// is NaN. In the filter's gradient those taps are dropped again.
Notes notes(const Problem& p) {
  for (int i = 0; i < p.rank; ++i) {
    if (p.weight[i + 2] % p.stride[i] && p.result() != kWeight) return kSpreadsNonFinite;
  }
  return 0;
}

Problem inner(const Problem& p) {
  Problem q = p;
  const int64_t multiple = p.groups == 1 ? kChannelMultiple : 1;
  q.weight[1] = rounded_up(p.weight[1] * phases(p), multiple);
  q.input[1] = q.weight[1] * p.groups;
  for (int i = 0; i < p.rank; ++i) {
    if (p.stride[i] == 1) continue;
    q.weight[i + 2] = pieces_of(p.weight[i + 2], p.stride[i]);
    q.input[i + 2] = p.shape(kOutput)[i + 2] + q.weight[i + 2] - 1;
    q.stride[i] = 1;
    q.padding[i] = 0;
  }
  return q;
}

// Views of a wide tensor and of a deep one, both as (first, channel, phases..., blocks...).
at::Tensor split_space(const Problem& p, at::Tensor wide) {
  for (int i = 0; i < p.rank; ++i) {
    const int64_t axis = 2 + 2 * i;
    wide = wide.unflatten(axis, {-1, p.stride[i]}).movedim(axis + 1, 2 + i);
  }
  return wide;
}

at::Tensor split_depth(const Problem& p, Role role, const at::Tensor& deep) {
  Shape sizes = {p.shape(role)[1]};
  sizes.insert(sizes.end(), p.stride.begin(), p.stride.begin() + p.rank);
  return deep.narrow(1, 0, sizes[0] * phases(p)).unflatten(1, sizes);
}

int64_t margin(const Problem& p, Role role, int axis) {
  return role == kInput && p.stride[axis] > 1 ? p.padding[axis] : 0;
}

at::Tensor deepen(const Problem& p, const Problem& q, Role role, const at::Tensor& tensor) {
  at::Tensor deep = empty_for(q, role, tensor.options());
  if (deep.size(1) > tensor.size(1) * phases(p)) deep.zero_();
  std::vector<Extent> extents;
  for (int i = 0; i < p.rank; ++i) {
    extents.push_back({i + 2, -margin(p, role, i), deep.size(i + 2) * p.stride[i]});
  }
  split_depth(p, role, deep).copy_(split_space(p, window(tensor, extents)));
  return deep;
}

at::Tensor widen(const Problem& p, Role role, const at::Tensor& deep) {
  Shape shape = p.shape(role);
  std::vector<Extent> extents;
  for (int i = 0; i < p.rank; ++i) {
    extents.push_back({i + 2, margin(p, role, i), shape[i + 2]});
    shape[i + 2] = deep.size(i + 2) * p.stride[i];
  }
  const at::Tensor wide = uninitialised(shape, deep.options(), p.channels_last);
  split_space(p, wide).copy_(split_depth(p, role, deep));
  return window(wide, extents);
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm* algorithm) {
  const Problem q = inner(p);
  Tensors deep = t;
  for (Role role : {kInput, kWeight}) {
    if (role != p.result()) deep[role] = deepen(p, q, role, t[role]);
  }
  const at::Tensor result = algorithm->run(deep);
  return p.result() == kOutput ? result : widen(p, p.result(), result);
}

Route route() {
  return {.needs = "a stride over 1 and no larger than the filter, without dilation",
          .notes = notes,
          .applies = applies,
          .inner = inner,
          .run = run};
}

}  // namespace convscope::space_to_depth
