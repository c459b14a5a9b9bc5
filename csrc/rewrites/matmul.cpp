// A matrix product, where the filter's windows do not overlap: 1x1 filters and patch embeddings.
#include "kernels/common/route.h"
#include "rewrites/gemm.h"

namespace convscope::matmul {

bool applies(const Problem& p) {
  for (int i = 0; i < p.rank; ++i) {
    const int64_t size = p.weight[i + 2];
    const bool one_window = p.shape(kOutput)[i + 2] == 1;
    if (p.padding[i] || (size > 1 && p.dilation[i] > 1) || (size > p.stride[i] && !one_window)) {
      return false;
    }
  }
  return p.groups == 1;
}

// A view of the input as (batch, positions..., patch...), the patch in the order of the weight's
// memory.
at::Tensor patches(const Problem& p, const at::Tensor& input) {
  const Shape output = p.shape(kOutput);
  Shape sizes = {input.size(0)}, strides = {input.stride(0)};
  const auto add = [&](int64_t size, int64_t stride) {
    sizes.push_back(size);
    strides.push_back(stride);
  };
  for (int i = 0; i < p.rank; ++i) add(output[i + 2], input.stride(i + 2) * p.stride[i]);
  if (!p.channels_last) add(input.size(1), input.stride(1));
  for (int i = 0; i < p.rank; ++i) add(p.weight[i + 2], input.stride(i + 2));
  if (p.channels_last) add(input.size(1), input.stride(1));
  return input.as_strided(sizes, strides);
}

at::Tensor run(const Problem& p, const Tensors& t, const Algorithm*) {
  const int64_t batch = p.input[0], filters = p.weight[0];
  const int64_t positions = p.elements(kOutput) / batch / filters;
  const int64_t patch = p.elements(kWeight) / filters;
  // Channels-last tensors are one tall matrix. Contiguous ones are a matrix for each sample.
  const bool tall = p.channels_last || positions == 1;
  const Shape rows = {tall ? 1 : batch, tall ? batch * positions : positions, -1};
  const auto as_role = [&](const at::Tensor& product, Role role) {
    return product.as_strided(p.shape(role), p.strides(role));
  };

  at::Tensor x, w, y;  // positions by patch, filters by patch, positions by filters
  if (t[kInput].defined()) x = patches(p, t[kInput]).reshape(rows);
  if (t[kWeight].defined()) {
    w = packed(t[kWeight], p.channels_last).as_strided({rows[0], filters, patch}, {0, patch, 1});
  }
  if (t[kOutput].defined()) y = t[kOutput].movedim(1, -1).reshape(rows);

  if (p.pass == Pass::Forward) {
    return as_role(tall ? multiply(p, x, w.mT()) : multiply(p, w, x.mT()), kOutput);
  }
  if (p.pass == Pass::BackwardFilter) {
    if (tall) return as_role(multiply(p, y.mT(), x), kWeight);
    // A partial sum for each sample is better than regrouping, unless it is the larger of the two.
    if (filters * patch > positions * (filters + patch)) {
      return as_role(multiply(p, y.reshape({1, -1, filters}).mT(), x.reshape({1, -1, patch})),
                     kWeight);
    }
    return as_role(multiply(p, y.mT(), x, true).sum(0).to(y.scalar_type()), kWeight);
  }

  const bool covers_input = batch * positions * patch == p.elements(kInput);
  if (covers_input && (patch == p.input[1] || positions == 1)) {
    return as_role(tall ? multiply(p, y, w) : multiply(p, w.mT(), y.mT()), kInput);
  }
  at::Tensor gradient = empty_for(p, kInput, y.options());
  if (!covers_input) gradient.zero_();
  const at::Tensor target = patches(p, gradient);
  target.copy_(multiply(p, y, w).view(target.sizes()));
  return gradient;
}

Route route() {
  return {.needs = "one group, no padding and windows that do not overlap, as with 1x1 filters",
          .applies = applies,
          .run = run};
}

}  // namespace convscope::matmul
