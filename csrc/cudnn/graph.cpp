#include "cudnn/graph.h"

#include "core/operation.h"

namespace convscope {
namespace {

struct OperationAttributes {
  cudnnBackendDescriptorType_t type;
  Attribute x, w, y, convolution, alpha, beta;
};

constexpr OperationAttributes kOperationAttributes[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}};

// A tensor that only passes between two operations of a graph has this id.
constexpr int64_t kVirtualId = 'v';

Descriptor tensor_descriptor(const Problem& p, Role role, int64_t id) {
  const bool is_virtual = id == kVirtualId;
  const cudnnDataType_t type = is_virtual ? compute_type(p.dtype) : data_type(p.dtype);
  Shape shape = role == kBias ? Shape(p.rank + 2, 1) : p.shape(role);
  if (role == kBias) shape[1] = p.elements(kBias);
  Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
  tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape);
  tensor.set(CUDNN_ATTR_TENSOR_STRIDES, packed_strides(shape, p.channels_last));
  tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id);
  tensor.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, role == kBias ? kFullAlignment : p.alignment[role]);
  if (is_virtual) tensor.set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, 1, &is_virtual);
  tensor.finalize("tensor");
  return tensor;
}

Descriptor bias_operation(const Problem& p, const Descriptor& sum) {
  const cudnnPointwiseMode_t mode = CUDNN_POINTWISE_ADD;
  const cudnnDataType_t type = compute_type(p.dtype);
  Descriptor add(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  add.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode);
  add.set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, 1, &type);
  add.finalize("addition");
  const Descriptor bias = tensor_descriptor(p, kBias, kTensorIds[3]);
  const Descriptor y = tensor_descriptor(p, kOutput, kTensorIds[2]);
  Descriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, add);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, sum);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, bias);
  operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
  operation.finalize("bias operation");
  return operation;
}

// There is no group count: cuDNN infers it from the channels of x and w.
Descriptor convolution_descriptor(const Problem& p) {
  const cudnnDataType_t type = compute_type(p.dtype);
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  Descriptor conv(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  conv.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
  conv.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode);
  conv.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, p.rank);
  conv.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, p.rank, p.padding.data());
  conv.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, p.rank, p.padding.data());
  conv.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, p.rank, p.dilation.data());
  conv.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, p.rank, p.stride.data());
  conv.finalize("convolution");
  return conv;
}

Descriptor new_device_properties() {
  if (const size_t version = cudnnGetVersion(); version < 90800) {
    throw Refused("describing a GPU, as --gpu and --save-gpu do, needs cuDNN 9.8, and this is 9." +
                  std::to_string(version / 100 % 100));
  }
  return Descriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR);
}

}  // namespace

Target Target::described_by(const std::string& properties_json) {
  auto properties = std::make_shared<Descriptor>(new_device_properties());
  try {
    properties->set(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR,
                    properties_json.size() + 1, properties_json.c_str());
    properties->finalize("device properties");
  } catch (const Refused& refusal) {
    throw std::invalid_argument(refusal.what());
  }
  return {nullptr, properties};
}

std::string device_properties_json(int device) {
  Descriptor properties = new_device_properties();
  properties.set(CUDNN_ATTR_DEVICEPROP_DEVICE_ID, CUDNN_TYPE_INT32, 1, &device);
  properties.finalize("device properties");
  return read_text(properties.raw(), CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION);
}

Graph::Graph(const Problem& problem, Target target)
    : problem_(problem.lifted()), target_(std::move(target)) {
  const Problem& p = problem_;
  const auto& names = kOperationAttributes[static_cast<size_t>(operation_of(p))];
  const Descriptor x = tensor_descriptor(p, x_role(p), kTensorIds[0]);
  const Descriptor w = tensor_descriptor(p, kWeight, kTensorIds[1]);
  const bool fused = p.bias == Bias::Fused;
  const Descriptor y = tensor_descriptor(p, y_role(p), fused ? kVirtualId : kTensorIds[2]);
  const Descriptor convolution = convolution_descriptor(p);
  const AttributeType scalar = p.dtype == DType::Float64 ? CUDNN_TYPE_DOUBLE : CUDNN_TYPE_FLOAT;

  Descriptor operation(names.type);
  operation.set(names.x, x);
  operation.set(names.w, w);
  operation.set(names.y, y);
  operation.set(names.convolution, convolution);
  operation.set(names.alpha, scalar, 1, scale_factor(p.dtype, 1));
  operation.set(names.beta, scalar, 1, scale_factor(p.dtype, 0));
  operation.finalize("operation");

  std::vector<Descriptor> operations;
  operations.push_back(std::move(operation));
  if (fused) operations.push_back(bias_operation(p, y));
  graph_.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations);
  if (target_.handle) {
    graph_.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &target_.handle);
  }
  graph_.finalize("operation graph");
}

}  // namespace convscope
