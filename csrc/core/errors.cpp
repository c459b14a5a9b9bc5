#include "core/errors.h"

namespace convscope {

void check(cudnnStatus_t status, const char* step) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::string message = std::string(step) + ": " + cudnnGetErrorString(status);
  char detail[512] = {};
  cudnnGetLastErrorString(detail, sizeof detail);
  std::string reason(detail);
  reason = reason.substr(0, reason.find('\n'));
  if (!reason.empty()) message += " (" + reason + ")";
  throw Refused(message);
}

void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or PyTorch would report it as its own at its next launch
  throw DeviceFault(std::string(step) + ": " + cudaGetErrorString(status));
}

}  // namespace convscope
