#include "aten/tensors.h"

#include <ATen/cuda/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

namespace convscope {
namespace {

constexpr std::array kScalarTypes = {at::kFloat, at::kHalf, at::kBFloat16, at::kDouble};

thread_local MemoryWatch* memory_watch = nullptr;

}  // namespace

at::MemoryFormat memory_format(int64_t dims, bool channels_last) {
  if (!channels_last) return at::MemoryFormat::Contiguous;
  return dims == 5 ? at::MemoryFormat::ChannelsLast3d : at::MemoryFormat::ChannelsLast;
}

at::ScalarType scalar_type(DType dtype) { return kScalarTypes[static_cast<size_t>(dtype)]; }

std::optional<DType> dtype_of(const at::Tensor& tensor) {
  for (size_t i = 0; i < kScalarTypes.size(); ++i) {
    if (kScalarTypes[i] == tensor.scalar_type()) return static_cast<DType>(i);
  }
  return std::nullopt;
}

at::TensorOptions options_of(const Problem& problem, const Tensors& tensors) {
  return tensors[problem.operands()[0]].options();
}

at::Tensor uninitialised(at::IntArrayRef shape, const at::TensorOptions& options,
                         bool channels_last) {
  if (memory_watch) return memory_watch->allocate(shape, options, channels_last);
  const at::MemoryFormat format = memory_format(shape.size(), channels_last);
  if (!options.device().is_cuda()) return at::empty(shape, options, format);
  // This spares the dispatcher, and the fill that deterministic mode adds.
  return at::detail::empty_cuda(shape, options.dtype().toScalarType(), options.device(), format);
}

at::Tensor empty_for(const Problem& problem, Role role, const at::TensorOptions& options) {
  return uninitialised(problem.shape(role), options, problem.channels_last);
}

at::Tensor scratch_bytes(int64_t bytes, at::Device device) {
  return uninitialised({bytes}, at::TensorOptions(at::kByte).device(device));
}

MemoryWatch::MemoryWatch(Place place) : place_(std::move(place)) { memory_watch = this; }
MemoryWatch::~MemoryWatch() { memory_watch = nullptr; }

at::Tensor MemoryWatch::allocate(at::IntArrayRef shape, const at::TensorOptions& options,
                                 bool channels_last) {
  guards_held();  // frees what the algorithm is done with
  const size_t bytes = c10::multiply_integers(shape) * options.dtype().itemsize();
  const auto buffer = buffers_.emplace_back(std::make_shared<GuardedBuffer>(place_, bytes));
  buffer->poison(place_, bytes);
  const Shape strides = shape.size() == 1 ? Shape{1} : packed_strides(shape.vec(), channels_last);
  return at::from_blob(buffer->data(), shape, strides, [buffer](void*) {}, options);
}

bool MemoryWatch::guards_held() {
  for (const auto& buffer : buffers_) held_ &= buffer->guards_hold(place_, buffer->bytes());
  std::erase_if(buffers_, [](const auto& buffer) { return buffer.use_count() == 1; });
  return held_;
}

at::Tensor aligned(const at::Tensor& tensor, at::MemoryFormat format, int64_t alignment) {
  at::Tensor result = tensor.contiguous(format);
  if (alignment_of(result.const_data_ptr()) < alignment) result = result.clone(format);
  return result;
}

at::Tensor packed(const at::Tensor& tensor, bool channels_last) {
  at::Tensor result = tensor.contiguous(memory_format(tensor.dim(), channels_last));
  // Axes of size 1 can have any stride, and PyTorch reads the layout from them.
  const Shape strides = packed_strides(result.sizes().vec(), channels_last);
  return result.strides() == at::IntArrayRef(strides) ? result
                                                      : result.as_strided(result.sizes(), strides);
}

at::Tensor as_if_new(const at::Tensor& tensor, bool channels_last) {
  const at::Tensor result = packed(tensor, channels_last);
  if (result.storage().nbytes() == result.nbytes()) return result;
  return uninitialised(result.sizes(), result.options(), channels_last).copy_(result);
}

at::Tensor stand_in(at::IntArrayRef sizes, at::IntArrayRef strides, const at::Tensor& like) {
  return at::for_blob(const_cast<void*>(like.const_data_ptr()), sizes)
      .strides(strides)
      .options(like.options())
      .target_device(like.device())
      .make_tensor();
}

}  // namespace convscope
