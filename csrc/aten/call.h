// From the arguments of an ATen convolution to the problems that its backend will be given.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/native/ConvUtils.h>

#include "aten/serial.h"
#include "aten/switches.h"
#include "core/problem.h"

namespace convscope {

using Backend = at::native::ConvBackend;

struct Arguments {
  const at::Tensor &input, &weight;
  c10::SymIntArrayRef stride, padding, dilation;
  bool transposed;
  c10::SymIntArrayRef output_padding;
  const c10::SymInt& groups;
};

// The operator that a forward came in by. All but the first go to cuDNN whatever PyTorch would
// choose, and the last two fuse it with what follows.
enum class Entry : char { Convolution, Cudnn, CudnnRelu, CudnnAddRelu };

// What a forward is told as arguments. A backward reads the same from torch's flags.
struct Settings {
  bool deterministic, allow_tf32;
  Switches switches;
  Entry entry = Entry::Convolution;

  static Settings current();
};

// One pass of a call.
struct Call {
  Problem problem;
  Backend backend;
  int device;  // negative for the CPU
  Switches switches;
  Entry entry = Entry::Convolution;
  // The result's layout. It differs from the problem's only for float64 on the CPU.
  bool result_channels_last = false;
  std::array<bool, 3> copied = {};  // by Role: what must first be copied into that layout
  Serial serial = 0;                // if it is remembered from call to call

  bool uses_cudnn() const {
    return backend == Backend::Cudnn || backend == Backend::CudnnTranspose;
  }
  bool is_fused() const { return entry >= Entry::CudnnRelu; }
};

// Each returns nothing for arguments that PyTorch will reject, and for what is not a problem:
// other dtypes, and zero-sized filters or images.
std::optional<Call> forward_call(const Arguments& arguments, const std::optional<at::Tensor>& bias,
                                 const Settings& settings);
// The data pass comes first. `mask` is PyTorch's: input, weight, bias.
std::vector<Call> backward_calls(const Arguments& arguments, const at::Tensor& grad_output,
                                 const Settings& settings, std::array<bool, 3> mask);

const char* name_of(Backend backend);

}  // namespace convscope
