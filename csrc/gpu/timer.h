// The one timer. A gate kernel holds the stream while the host queues a whole round of launches
// between device events, so the events see the GPU's time and none of the host's.
#pragma once

#include <functional>
#include <vector>

#include "core/json.h"
#include "gpu/launcher.h"
#include "gpu/memory.h"

namespace convscope {

struct TimerOptions {
  int samples = 45;          // at most
  double budget_us = 20000;  // fewer samples are taken when they would cost more; at least one
  bool cold = false;         // evict L2 before every launch
  // A warm-up that the host waits this long for is not repeated: the wait is the one sample.
  double give_up_us = 500'000;
  // Likewise, a first timed launch this long is the one sample.
  double lose_interest_us = 1e12;
};

struct Timing {
  std::vector<double> samples_us;  // each is the time of one launch
  double host_us = 0;              // the host's time to queue one launch

  double median_us() const;
  double spread_us() const;  // interquartile range
  Json to_json() const;
};

std::string timer_source();

class Timer {
 public:
  using Launch = std::function<void()>;

  explicit Timer(Place place);
  Timer(const Timer&) = delete;
  ~Timer();

  // `estimate_us` sizes the samples. Pass an earlier median, or 0 to have it measured first.
  Timing time(const Launch& launch, const TimerOptions& options, double estimate_us = 0);

 private:
  Timing gpu_round(const Launch& launch, int samples, int batch, bool cold);
  Timing cpu_round(const Launch& launch, int samples, int batch);
  void evict_l2();
  void shuffle_blocks();

  Place place_;
  std::vector<cudaEvent_t> events_;
  unsigned long long* published_ = nullptr;  // pinned memory that the gate kernel watches
  Kernel evict_, shuffle_;
  std::shared_ptr<void> eviction_;
  unsigned long long shuffles_ = 0;
};

}  // namespace convscope
