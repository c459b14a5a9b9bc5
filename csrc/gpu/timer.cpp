#include "gpu/timer.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/errors.h"
#include "gpu/base_kernels.h"

namespace convscope {
namespace {

// A pair of events adds about 2 us, so short launches are batched into samples of this length.
constexpr double kSampleUs = 250;
constexpr int kLargestBatch = 24;
// The driver's queue holds about a thousand entries, and one launch can be many kernels.
constexpr int kLaunchesPerRound = 72;
// An algorithm that waits for the stream, or fills the queue, would wait on the gate for ever.
constexpr unsigned long long kGatePatienceNs = 20'000'000;
constexpr int kThreadsToEvict = 256;
constexpr int kThreadsToShuffle = 256, kBlocksToShuffle = 2048;  // more than a GPU holds at once

double now_us() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::micro>(now).count();
}

double quantile(std::vector<double> values, double fraction) {
  std::sort(values.begin(), values.end());
  const double position = fraction * (values.size() - 1);
  const size_t low = std::floor(position), high = std::ceil(position);
  return values[low] + (values[high] - values[low]) * (position - low);
}

Kernel timer_kernel(const char* name) { return Module::cached("timer", "", timer_source)[name]; }

class Gate {
 public:
  Gate(unsigned long long* published, cudaStream_t stream) : published_(published) {
    timer_kernel("convscope_gate")(1, 1, stream, published, *published + 1, kGatePatienceNs);
  }
  ~Gate() { __atomic_add_fetch(published_, 1, __ATOMIC_SEQ_CST); }

 private:
  unsigned long long* published_;
};

}  // namespace

std::string timer_source() {
  return
#include "base_kernels_source.inc"
#include "timer_kernels_source.inc"
      ;
}

double Timing::median_us() const { return quantile(samples_us, 0.5); }
double Timing::spread_us() const { return quantile(samples_us, 0.75) - quantile(samples_us, 0.25); }

Json Timing::to_json() const {
  return Json::object({{"median_us", median_us()},
                       {"spread_us", spread_us()},
                       {"host_us", host_us},
                       {"samples_us", samples_us}});
}

Timer::Timer(Place place) : place_(std::move(place)) {
  if (!place_.gpu) return;
  // Loading a kernel waits for the device, so it cannot be left until the gate is shut.
  evict_ = timer_kernel("convscope_evict");
  shuffle_ = timer_kernel("convscope_shuffle");
  check(
      cudaHostAlloc(reinterpret_cast<void**>(&published_), sizeof *published_, cudaHostAllocMapped),
      "allocating the gate");
  *published_ = 0;
}

Timer::~Timer() {
  if (!place_.gpu) return;
  cudaStreamSynchronize(place_.stream);
  for (cudaEvent_t event : events_) cudaEventDestroy(event);
  cudaFreeHost(published_);
}

void Timer::evict_l2() {
  const size_t bytes = 2 * static_cast<size_t>(device_attribute(cudaDevAttrL2CacheSize));
  if (!eviction_) eviction_ = place_.allocate(bytes);
  // Twice, since nothing promises that L2 drops its oldest line first.
  for (int sweep = 0; sweep < 2; ++sweep) {
    evict_(bytes / (32 * kThreadsToEvict), kThreadsToEvict, place_.stream, eviction_.get());
  }
}

// A kernel that is launched over and over settles on one of several times, a few percent apart,
// and keeps it until a large kernel of another kind runs: apparently the GPU keeps dealing its
// blocks to the same SMs. With this between them, each sample is a new draw.
void Timer::shuffle_blocks() {
  const unsigned blocks = kBlocksToShuffle + kernels::scramble(++shuffles_) % 1024;
  shuffle_(blocks, kThreadsToShuffle, place_.stream);
}

Timing Timer::gpu_round(const Launch& launch, int samples, int batch, bool cold) {
  while (events_.size() < 2 * static_cast<size_t>(samples)) {
    cudaEvent_t event;
    check(cudaEventCreate(&event), "creating an event");
    events_.push_back(event);
  }
  std::vector<double> host;
  {
    const Gate gate(published_, place_.stream);
    for (int sample = 0; sample < samples; ++sample) {
      cold ? evict_l2() : shuffle_blocks();
      check(cudaEventRecord(events_[2 * sample], place_.stream), "recording an event");
      for (int i = 0; i < batch; ++i) {
        const double start = now_us();
        launch();
        host.push_back(now_us() - start);
      }
      check(cudaEventRecord(events_[2 * sample + 1], place_.stream), "recording an event");
    }
  }
  place_.synchronize();
  Timing timing{{}, quantile(host, 0.5)};
  for (int sample = 0; sample < samples; ++sample) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events_[2 * sample], events_[2 * sample + 1]),
          "reading an event");
    timing.samples_us.push_back(1000.0 * milliseconds / batch);
  }
  return timing;
}

Timing Timer::cpu_round(const Launch& launch, int samples, int batch) {
  Timing timing;
  for (int sample = 0; sample < samples; ++sample) {
    const double start = now_us();
    for (int i = 0; i < batch; ++i) launch();
    timing.samples_us.push_back((now_us() - start) / batch);
  }
  timing.host_us = timing.median_us();
  return timing;
}

Timing Timer::time(const Launch& launch, const TimerOptions& options, double estimate_us) {
  const auto round = [&](int samples, int batch) {
    return place_.gpu ? gpu_round(launch, samples, batch, options.cold)
                      : cpu_round(launch, samples, batch);
  };
  if (estimate_us <= 0) {
    // The warm-up runs outside the gate: loading a kernel waits for the device.
    place_.synchronize();
    launch();
    const double queued = now_us();
    place_.synchronize();
    if (const double waited = now_us() - queued; waited > options.give_up_us) return {{waited}, 0};
    Timing first = round(1, 1);
    estimate_us = first.median_us();
    if (estimate_us > std::min(options.budget_us, options.lose_interest_us)) return first;
  }

  const int batch =
      options.cold ? 1 : std::clamp<double>(kSampleUs / estimate_us, 1, kLargestBatch);
  const size_t wanted = std::clamp<double>(options.budget_us / (estimate_us * batch), 1,
                                           std::max(options.samples, 1));
  Timing timing;
  std::vector<double> host;
  while (timing.samples_us.size() < wanted) {
    const Timing part = round(
        std::min<size_t>(wanted - timing.samples_us.size(), kLaunchesPerRound / batch), batch);
    timing.samples_us.insert(timing.samples_us.end(), part.samples_us.begin(),
                             part.samples_us.end());
    host.push_back(part.host_us);
  }
  timing.host_us = quantile(host, 0.5);
  return timing;
}

}  // namespace convscope
