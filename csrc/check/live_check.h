// Holds one real result to float64, on the tensors that it was made from, without waiting.
#pragma once

#include "check/fingerprint.h"
#include "check/reference.h"
#include "check/result_buffer.h"

namespace convscope {

// One pass that has been queued. Its tensors may have any strides.
struct Subject {
  Problem problem;
  Pointers data;
  Layout layout;
  const void* bias = nullptr;  // that the result includes
  int64_t bias_stride = 1;
  // FFT or Winograd, whose errors follow the operands' largest values, and not an element's terms.
  bool transforms = false;
};

// The sum of the output's gradient over all but the channels, as a convolution.
Subject bias_gradient_of(const Subject& backward, void* result, int64_t stride);

// By Role. The bias's place has a forward's bias, or the gradient that a backward made for it.
using Fingerprints = std::array<std::optional<uint64_t>, 4>;

struct FingerprintRequest {
  std::array<bool, 3> known = {};  // by Role: operands that need not be read for it
  void* bias_gradient = nullptr;
  int64_t bias_gradient_stride = 1;
};

struct Finding {
  enum class Kind { Ok, Inherited, Overflow, Wrong };  // mildest first

  Kind kind = Kind::Ok;
  std::optional<double> error;  // unless the call was only scanned
  std::string detail;
  std::vector<std::string> non_finite;  // the operands that held NaN or Inf
  std::optional<bool> tf32;             // whether float32 was cut to it, if the samples show that
  bool vacuous = false;                 // every sampled term was zero, which proves little
};
const char* name_of(Finding::Kind kind);

std::string live_check_source();  // what NVRTC is given

class LiveCheck {
 public:
  enum class Depth {
    Scan,   // the result and any small operand, for NaN and Inf; sampled only if there is one
    Light,  // every tensor is scanned, and the result sampled
    Full,   // likewise, with more samples
  };

  // Queues its work on the place's stream. Each seed gives other samples.
  LiveCheck(const Subject& subject, Depth depth, uint64_t seed, const Place& place,
            const std::optional<FingerprintRequest>& request = std::nullopt);
  LiveCheck(LiveCheck&&) = default;
  ~LiveCheck();

  // These make no CUDA call, and suit any thread.
  bool is_ready() const;
  Finding conclude() const;           // once it is ready
  Fingerprints fingerprints() const;  // likewise

 private:
  using Prints = std::optional<kernels::Fingerprinting>;

  Prints plan_prints(const FingerprintRequest& request, const kernels::Scan& scan);
  void run_on_gpu(const kernels::Scan& scan, const Prints& prints, cudaStream_t stream) const;
  void run_on_host(const kernels::Scan& scan, const Prints& prints) const;
  kernels::Part whole_sample(int sample) const;
  kernels::Bits mark(const kernels::Bits* words, int which) const;

  Problem problem_;
  bool transforms_;
  std::array<bool, kernels::kTensors> fingerprinted_ = {};
  std::shared_ptr<ResultBuffer> buffer_;
  kernels::Inquiry inquiry_;
};

}  // namespace convscope
