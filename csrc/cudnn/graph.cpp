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

Descriptor tensor_descriptor(const Problem& p, Role role, int64_t id) {
  const cudnnDataType_t type = data_type(p.dtype);
  const Shape shape = p.shape(role);
  Descriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, 1, &type);
  tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS, shape);
  tensor.set(CUDNN_ATTR_TENSOR_STRIDES, packed_strides(shape, p.channels_last));
  tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, id);
  tensor.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, p.alignment[role]);
  tensor.finalize("tensor");
  return tensor;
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
  const Descriptor y = tensor_descriptor(p, y_role(p), kTensorIds[2]);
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
  graph_.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations);
  if (target_.handle) {
    graph_.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &target_.handle);
  }
  graph_.finalize("operation graph");
}

}  // namespace convscope
