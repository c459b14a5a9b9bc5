#include "force/unfusing.h"

#include <cuda_runtime_api.h>

#include <map>

namespace convscope {
namespace {

// Each kernel's traffic, in outputs read or written. PyTorch adds a bias at about half the speed of
// its plain elementwise kernels.
constexpr int kBiasTraffic = 4, kAddTraffic = 3, kReluTraffic = 2;
constexpr double kShareOfPeak = 0.8, kLaunchUs = 2;

double bytes_per_us(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    return cudaDeviceGetAttribute(&value, which, device) == cudaSuccess ? value : 0;
  };
  // Asking for a clock rate can take a millisecond.
  thread_local std::map<int, double> known;
  const auto [entry, is_new] = known.try_emplace(device);
  if (is_new) {
    const double transfers = 2e-3 * attribute(cudaDevAttrMemoryClockRate);  // from kHz, both edges
    entry->second = kShareOfPeak * transfers * attribute(cudaDevAttrGlobalMemoryBusWidth) / 8;
  }
  return entry->second;
}

}  // namespace

// The fused call takes about the heuristic's time less its bias. Unfused, the pick's time grows by
// the sum and the ReLU. But cuDNN fuses half precision only in channels-last, and its transposes
// of a contiguous call's addend and output cost as much as that traffic. The launches are left.
// And a fused depthwise call takes several times as long as even the heuristic's plain one.
bool is_worth_unfusing(const Pick& pick, const Call& call) {
  const Problem& timed = pick.problem;
  const bool promises_more = pick.any_batch || pick.max_workspace || timed.deterministic;
  if (promises_more || timed.is_depthwise() || !pick.time_us || !pick.heuristic_us) return true;
  const double output_us =
      timed.elements(kOutput) * size_of(timed.dtype) / bytes_per_us(call.device);
  const bool transposes = !timed.channels_last && size_of(timed.dtype) == 2;
  const auto kernel_us = [&](int traffic) {
    return kLaunchUs + (transposes ? 0 : traffic * output_us);
  };
  double price_us = kernel_us(kReluTraffic);
  if (call.problem.has_bias()) price_us += kernel_us(kBiasTraffic);
  if (call.entry == Entry::CudnnAddRelu) price_us += kernel_us(kAddTraffic);
  return pick.heuristic_us - pick.time_us > price_us;
}

}  // namespace convscope
