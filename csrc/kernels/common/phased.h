// Launches the layout and bias kernels, on a GPU or, one thread after another, on the host.
//
// Such a kernel is written as phases, with a barrier between each and the next. The host gets the
// same effect by running one phase for every thread of a block before it starts the next phase. So
// the very code that a GPU runs, index arithmetic and all, is tested where there is no GPU.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <bit>

#include "aten/tensors.h"
#include "gpu/launcher.h"
#include "kernels/common/element_kernels.h"
#include "kernels/common/sources.h"

namespace convscope {

// From a source that depends on the name and the tensor's type alone. `name` must be a constant.
inline Kernel typed_kernel(std::string (*source)(const char*, DType), const char* name,
                           const at::Tensor& like) {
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
                   const at::Tensor& like) {
  TORCH_CHECK(blocks <= INT_MAX, "the tensor is too large for ", Arguments::kName);
  TORCH_INTERNAL_ASSERT(shared_bytes <= kPlainSharedBytes);
  if (like.is_cuda()) {
    typed_kernel(layout_or_bias_source, Arguments::kName, like)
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

inline int64_t pieces_of(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }
inline int64_t rounded_up(int64_t length, int64_t step) { return pieces_of(length, step) * step; }

inline elements::Divisor divisor_of(int64_t value) {
  const int shift = 31 + std::bit_width<uint64_t>(value - 1);
  return {static_cast<int>(value), shift,
          static_cast<unsigned>(pieces_of(int64_t{1} << shift, value))};
}

}  // namespace convscope
