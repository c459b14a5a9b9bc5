#include "algorithms/native.h"

#include <ATen/Context.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/_convolution_compositeexplicitautograd_dispatch.h>
#include <ATen/ops/_slow_conv2d_backward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/convolution_backward_compositeexplicitautograd_dispatch.h>

namespace convscope {
namespace {

// The stubs' call operators are compiled for libtorch's own CPU variants, so they cannot be used
// from outside it. Their CUDA entries can.
template <class Stub>
typename Stub::FnPtr cuda_entry(Stub& stub) {
  return reinterpret_cast<typename Stub::FnPtr>(
      reinterpret_cast<at::native::DispatchStubImpl&>(stub).cuda_dispatch_ptr);
}

// Mirrors the choice that at::native::convolution_backward makes on CUDA without cuDNN.
at::Tensor native_cuda_backward(const Problem& p, const Tensors& tensors) {
  using namespace at::native;
  const auto axes = [&](const int64_t* first) { return at::IntArrayRef(first, p.rank); };
  const auto kernel = axes(&p.weight[2]), stride = axes(p.stride.data());
  const auto padding = axes(p.padding.data()), dilation = axes(p.dilation.data());
  const bool data = p.pass == Pass::BackwardData, flat = p.rank == 2;
  const std::array<bool, 3> mask = {data, !data, false};
  const auto wanted = [&](auto results) {
    return data ? std::get<0>(results) : std::get<1>(results);
  };
  const at::Tensor &input = tensors[kInput], &weight = tensors[kWeight], &grad = tensors[kOutput];

  if (!p.transposed && p.groups > 1 && p.groups == p.input[1]) {
    if (flat) {
      return wanted(cuda_entry(conv_depthwise2d_backward_stub)(grad, input, weight, kernel, stride,
                                                               padding, dilation, {data, !data}));
    }
    return wanted(cuda_entry(conv_depthwise3d_backward_stub)(grad, input, weight, kernel, stride,
                                                             padding, dilation, mask));
  }

  std::vector<at::Tensor> parts;
  for (int64_t group = 0; group < p.groups; ++group) {
    const auto share = [&](const at::Tensor& tensor, int dim) {
      const int64_t size = tensor.size(dim) / p.groups;
      return tensor.narrow(dim, group * size, size).contiguous();
    };
    const at::Tensor g = share(grad, 1), x = share(input, 1), w = share(weight, 0);
    if (p.transposed) {
      const auto entry = flat ? cuda_entry(slow_conv_transpose2d_backward_stub)
                              : cuda_entry(slow_conv_transpose3d_backward_stub);
      parts.push_back(wanted(
          entry(g, x, w, kernel, stride, padding, axes(p.output_padding.data()), dilation, mask)));
    } else if (flat && p.dilation == Problem().dilation) {
      parts.push_back(wanted(at::_slow_conv2d_backward(g, x, w, kernel, stride, padding, mask)));
    } else {
      const auto entry = flat ? cuda_entry(slow_conv_dilated2d_backward_stub)
                              : cuda_entry(slow_conv_dilated3d_backward_stub);
      parts.push_back(wanted(entry(g, x, w, kernel, stride, padding, dilation, mask)));
    }
  }
  return parts.size() == 1 ? parts.front() : at::cat(parts, data ? 1 : 0);
}

// A forward takes cuDNN's switch as an argument. A backward does not, so this is for the CPU only.
at::Tensor run_without_cudnn(const Problem& p, const Tensors& t) {
  const auto axes = [&](const std::array<int64_t, 3>& values) {
    return at::IntArrayRef(values.data(), p.rank);
  };
  if (p.pass == Pass::Forward) {
    return at::compositeexplicitautograd::_convolution(
        t[kInput], t[kWeight], t[kBias], axes(p.stride), axes(p.padding), axes(p.dilation),
        p.transposed, axes(p.output_padding), p.groups, /*benchmark=*/false, p.deterministic,
        /*cudnn_enabled=*/false, p.allow_tf32);
  }
  const bool data = p.pass == Pass::BackwardData;
  auto grads = at::compositeexplicitautograd::convolution_backward(
      t[kOutput], t[kInput], t[kWeight], std::nullopt, axes(p.stride), axes(p.padding),
      axes(p.dilation), p.transposed, axes(p.output_padding), p.groups, {data, !data, false});
  return data ? std::get<0>(grads) : std::get<1>(grads);
}

class NativeAlgorithm final : public Algorithm {
 public:
  explicit NativeAlgorithm(const Problem& problem) : problem_(problem.lifted()) {
    id = AlgorithmId::native();
  }

  at::Tensor run(const Tensors& given) const override {
    // These kernels multiply matrices, which have a TF32 flag of their own.
    std::optional<at::NoTF32Guard> no_tf32;
    if (problem_.forbids_tf32()) no_tf32.emplace();
    Tensors tensors = given;
    const Role result = problem_.result();
    const at::TensorOptions options = options_of(problem_, given);
    const bool forward = result == kOutput, gpu = options.device().is_cuda();
    // A backward reads only the shape of the tensor whose gradient it makes.
    tensors[result] =
        forward ? at::Tensor()
                : uninitialised(problem_.shape(result), options, problem_.channels_last && !gpu);
    // The CUDA kernels take contiguous tensors, and some go astray on the odd strides that an axis
    // of size 1 may have, as when a channels-last volume has shrunk to one voxel.
    for (Role role : kRoles) {
      if (gpu && tensors[role].defined()) tensors[role] = packed(tensors[role], false);
    }
    const at::Tensor made = as_if_new(forward || !gpu ? run_without_cudnn(problem_, tensors)
                                                      : native_cuda_backward(problem_, tensors),
                                      problem_.channels_last);
    if (problem_.has_bias() && !forward) finish_bias_as_pytorch(given, result, made);
    return made;
  }

 private:
  Problem problem_;
};

}  // namespace

std::unique_ptr<Algorithm> make_native(const Problem& problem) {
  return std::make_unique<NativeAlgorithm>(problem);
}

}  // namespace convscope
