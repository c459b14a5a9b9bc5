#include "core/errors.h"

namespace convscope {
namespace {

Refused::Cause cause_of(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED ||
      status == CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED) {
    return Refused::Cause::OutOfMemory;
  }
  const int category = CUDNN_STATUS_CATEGORY(status);
  return category == CUDNN_STATUS_BAD_PARAM || category == CUDNN_STATUS_NOT_SUPPORTED
             ? Refused::Cause::Unsupported
             : Refused::Cause::Fault;
}

}  // namespace

void check(cudnnStatus_t status, const char* step) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::string message = std::string(step) + ": " + cudnnGetErrorString(status);
  char detail[512] = {};
  cudnnGetLastErrorString(detail, sizeof detail);
  std::string reason(detail);
  reason = reason.substr(0, reason.find('\n'));
  if (!reason.empty()) message += " (" + reason + ")";
  throw Refused(message, cause_of(status));
}

void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch would report it as its own at its next launch
  throw DeviceFault(std::string(step) + ": " + cudaGetErrorString(status));
}

}  // namespace convscope
