// Launches the layout and bias kernels, on a GPU or, one thread after another, on the host.
//
// Such a kernel is written as phases, with a barrier between each and the next. The host gets the
// same effect by running one phase for every thread of a block before it starts the next phase. So
// the very code that a GPU runs, index arithmetic and all, is tested where there is no GPU.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include "aten/tensors.h"
#include "gpu/launcher.h"
#include "kernels/common/counting.h"
#include "kernels/common/element_kernels.h"
#include "kernels/common/sources.h"

namespace convscope {

using TypedSource = std::string (*)(const char* kernel, DType);

// From a source that depends on the name and the tensor's type alone. `name` must be a constant.
inline Kernel typed_kernel(TypedSource source, const char* name, const at::Tensor& like) {
  const DType dtype = dtype_of(like).value();
  return Module::cached(name, {static_cast<char>(dtype)},
                        [&] { return source(name, dtype); })[name];
}

// Calls work(T{}) for the tensor's type.
template <class Work>
void with_host_type(const at::Tensor& like, Work work) {
  switch (like.scalar_type()) {
    case at::kHalf:
      return work(at::Half{});
    case at::kBFloat16:
      return work(at::BFloat16{});
    case at::kFloat:
      return work(float{});
    default:
      return work(double{});
  }
}

template <class T, class Arguments>
void run_on_host(const Arguments& kernel, unsigned blocks, size_t shared_bytes) {
  // Filled with NaN, so that reading what no thread has written shows.
  std::vector<elements::Vector<char>> shared(shared_bytes / elements::kWidestAccess + 1);
  for (unsigned block = 0; block < blocks; ++block) {
    std::memset(shared.data(), 0xFF, shared_bytes);
    for (int phase = 0; phase < Arguments::kPhases; ++phase) {
      for (int thread = 0; thread < elements::kBlockThreads; ++thread) {
        kernel.template step<T>(phase, block, thread, shared.data());
      }
    }
  }
}

template <class Arguments>
void launch_phased(const Arguments& kernel, int64_t blocks, size_t shared_bytes,
                   const at::Tensor& like, TypedSource source = layout_or_bias_source) {
  TORCH_CHECK(blocks <= INT_MAX, "the tensor is too large for ", Arguments::kName);
  TORCH_INTERNAL_ASSERT(shared_bytes <= kPlainSharedBytes);
  if (like.is_cuda()) {
    typed_kernel(source, Arguments::kName, like)
        .with_shared(shared_bytes)(blocks, elements::kBlockThreads,
                                   c10::cuda::getCurrentCUDAStream(like.get_device()).stream(),
                                   kernel);
    return;
  }
  with_host_type(like, [&]<class T>(T) { run_on_host<T>(kernel, blocks, shared_bytes); });
}

// The size of a Number, where this tensor is.
inline size_t number_bytes(const at::Tensor& like) {
  return like.is_cuda() ? std::max(like.itemsize(), sizeof(float)) : sizeof(double);
}

}  // namespace convscope
