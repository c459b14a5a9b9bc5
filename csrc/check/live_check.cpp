#include "check/live_check.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>

#include "core/errors.h"
#include "core/operation.h"
#include "core/rounding.h"
#include "gpu/launcher.h"

namespace convscope {
namespace {

using kernels::Index;
using kernels::Inquiry;
using kernels::kLiveCheckThreads;

// By Depth. A full check takes about a millisecond on a GPU, and a light one a tenth of that.
struct SampleBudget {
  int64_t gpu_products, cpu_products;
  int64_t fewest_samples, most_blocks;
};
constexpr SampleBudget kSampleBudgets[] = {{1 << 22, 1 << 18, 8, 128},
                                           {1 << 22, 1 << 18, 8, 256},
                                           {1 << 25, 1 << 20, 32, kernels::kMostParts}};
// An operand this small adds nothing that counts to the scan of every call.
constexpr int64_t kSmallOperandBytes = 4 << 20, kSmallOperandShare = 8;
constexpr unsigned kRangeBlocks = 512;

// Winograd's transforms enlarge their operands by up to about this.
constexpr double kTransformGain = 100;
// Of the largest term that the operands allow, a transform may leave this many tolerances anywhere.
constexpr double kTransformLeak = 0.1;
// A sum that is split is rounded to the result's type once for each piece.
constexpr double kMostRoundings = 16;
// The bound on a sum's rounding would excuse anything at 10^7 terms, which no kernel adds in a row.
constexpr double kMostLongSumError = 0.2;
// The wide limit of bfloat16 is for gradients, whose pieces engines add up in that type.
constexpr double kBFloat16ForwardTolerance = 0.03;
// One account of the errors is believed if the other leaves this many times their square.
constexpr double kClearMargin = 4;

struct LiveCheckKernels {
  Kernel scan, fingerprint, survey, sample;
};

LiveCheckKernels loaded_kernels() {
  try {
    const Module& module = Module::cached("live check", "", live_check_source);
    return {module["convscope_check_scan"], module["convscope_check_fingerprint"],
            module["convscope_check_range"], module["convscope_check_sample"]};
  } catch (const DeviceFault& fault) {
    throw Refused(fault.what());
  }
}

bool has_no_gaps(const kernels::Tensor& t) {
  std::vector<std::pair<Index, Index>> axes;
  for (int d = 0; d < 5; ++d) {
    if (t.size[d] > 1) axes.emplace_back(t.stride[d], t.size[d]);
  }
  std::ranges::sort(axes);
  Index expected = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != expected) return false;
    expected *= size;
  }
  return true;
}

Inquiry inquiry_for(const Subject& subject, LiveCheck::Depth depth, bool gpu) {
  const Problem& p = subject.problem;
  Inquiry q{};
  q.c = convolution_of(p, subject.data, subject.layout);
  if (!q.c.x.array.data) q.c.x.array.count = 0;
  const Index channels = subject.bias ? p.shape(kOutput)[1] : 0;
  q.bias = {{const_cast<void*>(subject.bias), channels, static_cast<int>(p.dtype)},
            {1, channels, 1, 1, 1},
            {0, subject.bias_stride, 0, 0, 0}};
  for (int i = 0; i < kernels::kTensors; ++i) q.dense[i] = has_no_gaps(kernels::tensor_of(q, i));
  q.must_sample = depth != LiveCheck::Depth::Scan;
  q.must_survey = q.must_sample && subject.transforms;

  const SampleBudget& budget = kSampleBudgets[static_cast<size_t>(depth)];
  const int64_t affordable = (gpu ? budget.gpu_products : budget.cpu_products) / q.c.terms;
  q.samples = std::min<int64_t>(kernels::result_of(q.c).array.count,
                                std::clamp(affordable, budget.fewest_samples, budget.most_blocks));
  q.parts = std::min(budget.most_blocks / q.samples, pieces_of(q.c.terms, kLiveCheckThreads));
  return q;
}

// What the scan cannot read in chunks is left to the survey.
kernels::Scan scan_for(Inquiry& q) {
  const auto bytes = [](const kernels::Array& a) { return a.count * kernels::bytes_of(a.dtype); };
  const Index small = std::max<Index>(kSmallOperandBytes,
                                      bytes(kernels::result_of(q.c).array) / kSmallOperandShare);
  constexpr Index kBlockBytes =
      sizeof(kernels::Chunk) * kernels::kChunksForAThread * kLiveCheckThreads;
  kernels::Scan scan{{}, {}, q.ticket, q.marks};
  Index blocks = 0;
  for (int i = 0; i < kernels::kTensors; ++i) {
    const kernels::Array& a = scan.arrays[i] = kernels::tensor_of(q, i).array;
    const bool needed = a.count && (q.must_sample || i == kernels::result_place(q.c));
    if (!q.dense[i] || alignment_of(a.data) < static_cast<int64_t>(sizeof(kernels::Chunk))) {
      q.must_survey |= needed;
    } else if (needed || bytes(a) <= small) {
      blocks += pieces_of(bytes(a), kBlockBytes);
    }
    scan.end[i] = blocks;
  }
  return scan;
}

// How far from the truth an element may be for reasons that do not shrink with the truth itself.
double explained_miss(const Problem& p, const Precision& precision, const kernels::Part& sample) {
  const double terms = terms_per_element(p), truth = sample.sums[kernels::kTruth];
  const double unit =
      std::array{0x1p-23, 0x1p-10, 0x1p-7, 0x1p-52}[static_cast<size_t>(p.dtype)];  // at 1
  const bool wide = p.dtype == DType::Float64;
  const double size = std::max(std::abs(truth), std::sqrt(sample.sums[kernels::kSquares]));
  const double rounding = (wide ? 0x1p-53 : 0x1p-24) * std::sqrt(terms);
  const double long_sum =
      std::min(rounding * sample.sums[kernels::kMagnitudes], kMostLongSumError * size) +
      rounding * std::abs(sample.bias);
  // Equal operands round alike, so on flat data TF32's errors add up and do not average out.
  const auto miss = [&](int sum) { return std::abs(sample.sums[sum] - truth); };
  const double as_read = 2 * (p.dtype == DType::Float32 && p.allow_tf32
                                  ? std::max(miss(kernels::kIfRounded), miss(kernels::kIfTruncated))
                                  : miss(kernels::kIfFlushed));
  const double underflow = precision.smallest * std::min(std::sqrt(terms) / 4, kMostRoundings) +
                           (wide ? DBL_MIN : FLT_MIN) * terms;
  return long_sum + as_read + underflow + 2 * unit * std::abs(sample.bias);
}

// An engine that may use TF32 need not, so the results decide: they lie either by the true sums or
// by the sums of operands that were cut to TF32. Neither shows if the operands fit TF32, or if a
// long sum or a transform rounds as much as TF32 does.
std::optional<bool> shows_tf32(const std::vector<kernels::Part>& samples) {
  double from_truth = 0, from_rounded = 0, from_truncated = 0, rounding = 0;
  for (const auto& [sums, value, bias, ticket] : samples) {
    const double sum = value - bias, size = std::sqrt(sums[kernels::kSquares]);
    const auto square = [&](double miss) { return std::pow(miss / size, 2); };
    if (!std::isfinite(square(sum) + square(sums[kernels::kIfRounded]))) continue;
    from_truth += square(sum - sums[kernels::kTruth]);
    from_rounded += square(sum - sums[kernels::kIfRounded]);
    from_truncated += square(sum - sums[kernels::kIfTruncated]);
    rounding += square(sums[kernels::kIfRounded] - sums[kernels::kTruth]);
    // Flushing is no sign of TF32, and a large bias rounds the result too.
    const double otherwise = square(sums[kernels::kIfFlushed] - sums[kernels::kTruth]) +
                             square(0x1p-24 * (std::abs(value) + size));
    from_rounded += otherwise;
    from_truncated += otherwise;
    rounding -= kClearMargin * otherwise;
  }
  if (kClearMargin * std::min(from_rounded, from_truncated) < from_truth) return true;
  if (kClearMargin * from_truth < rounding) return false;
  return std::nullopt;
}

Role role_at(const Problem& p, int which) {
  return std::array{x_role(p), kWeight, y_role(p), kBias}[which];
}

std::string operand_name(const Problem& p, int which) {
  if (which == kernels::kBias) return "bias";
  const Role role = role_at(p, which);
  return role == kOutput ? "grad_output" : name_of(role);
}

}  // namespace

std::string live_check_source() {
  return reference_source() +
#include "live_check_kernels_source.inc"
// It builds on that.
#include "fingerprint_kernels_source.inc"
      ;
}

const char* name_of(Finding::Kind kind) {
  return std::array{"ok", "inherited", "overflow", "wrong"}[static_cast<size_t>(kind)];
}

Subject bias_gradient_of(const Subject& backward, void* result, int64_t stride) {
  const Shape output = backward.problem.shape(kOutput);
  Problem p;
  p.rank = backward.problem.rank;
  p.dtype = backward.problem.dtype;
  p.allow_tf32 = backward.problem.allow_tf32;
  p.pass = Pass::BackwardFilter;
  std::ranges::copy(output, p.input.begin());
  p.weight[0] = std::exchange(p.input[1], 1);
  return {p,
          {nullptr, result, backward.data[kOutput]},
          {{Shape(), Shape{stride}, backward.layout.strides[kOutput]}}};
}

LiveCheck::LiveCheck(const Subject& subject, Depth depth, uint64_t seed, const Place& place,
                     const std::optional<FingerprintRequest>& request)
    : problem_(place.gpu ? subject.problem.under_tf32_override() : subject.problem),
      transforms_(subject.transforms),
      inquiry_(inquiry_for(subject, depth, place.gpu)) {
  if (place.gpu) loaded_kernels();
  buffer_ = ResultBuffer::borrow(place);
  inquiry_.seed = seed;
  inquiry_.ticket = buffer_->ticket;
  inquiry_.marks = buffer_->marks;
  inquiry_.report = buffer_->report;
  const kernels::Scan scan = scan_for(inquiry_);
  const Prints prints = request ? plan_prints(*request, scan) : std::nullopt;
  place.gpu ? run_on_gpu(scan, prints, place.stream) : run_on_host(scan, prints);
}

// What the scan would have read is read in any case.
LiveCheck::Prints LiveCheck::plan_prints(const FingerprintRequest& request,
                                         const kernels::Scan& scan) {
  const auto is_scanned = [&](int i) { return scan.end[i] > (i ? scan.end[i - 1] : 0); };
  std::array<kernels::Tensor, kernels::kTensors> tensors = {};
  for (int i = 0; i < kernels::kTensors; ++i) {
    if (i == kernels::kBias || is_scanned(i) || !request.known[role_at(problem_, i)]) {
      tensors[i] = kernels::tensor_of(inquiry_, i);
    }
  }
  if (request.bias_gradient) {
    kernels::Tensor& gradient = tensors[kernels::kBias];
    gradient.array.data = request.bias_gradient;
    gradient.array.count = gradient.size[1] = problem_.shape(kOutput)[1];
    gradient.stride[1] = request.bias_gradient_stride;
  }
  Prints prints = plan_fingerprints(tensors, static_cast<int>(problem_.dtype));
  if (!prints) return prints;
  // The operands' ends are still in the cache. The result comes last, since it is read next.
  prints->first_block = prints->end[kernels::result_place(inquiry_.c)];
  prints->ticket = inquiry_.ticket;
  prints->marks = inquiry_.marks;
  inquiry_.has_fingerprints = true;
  for (int i = 0; i < kernels::kTensors; ++i) {
    fingerprinted_[i] = tensors[i].array.count;
    prints->walks[i].scans = is_scanned(i);
  }
  return prints;
}

LiveCheck::~LiveCheck() {
  if (buffer_ && !is_ready()) new std::shared_ptr(buffer_);  // kernels may still write there
}

void LiveCheck::run_on_gpu(const kernels::Scan& scan, const Prints& prints,
                           cudaStream_t stream) const {
  const LiveCheckKernels launch = loaded_kernels();
  if (prints) {
    launch.fingerprint(prints->end[kernels::kTensors - 1], kLiveCheckThreads, stream, *prints);
  } else if (const Index blocks = scan.end[kernels::kTensors - 1]) {
    launch.scan(blocks, kLiveCheckThreads, stream, scan);
  }
  launch.survey(kRangeBlocks, kLiveCheckThreads, stream, inquiry_);
  launch.sample(inquiry_.samples * inquiry_.parts, kLiveCheckThreads, stream, inquiry_);
}

void LiveCheck::run_on_host(const kernels::Scan& scan, const Prints& prints) const {
  const Inquiry& q = inquiry_;
  if (prints) {
    take_fingerprints_on_host(*prints);
    for (int i = 0; i < kernels::kTensors; ++i) kernels::report_fingerprint(q, i);
  }
  for (Index block = 0; !prints && block < scan.end[kernels::kTensors - 1]; ++block) {
    for (int thread = 0; thread < kLiveCheckThreads; ++thread) kernels::scan(scan, block, thread);
  }
  kernels::survey(q, 0, 1);
  if (!kernels::has_to_sample(q)) {
    q.report->quiet = q.ticket;
    return;
  }
  for (int thread = 0; thread < kLiveCheckThreads; ++thread) {
    if (kernels::finds_a_loss(q, thread)) q.report->lost = q.ticket;
  }
  for (int block = 0; block < q.samples * q.parts; ++block) {
    Index at[5];
    double sums[kernels::kSums] = {};
    kernels::choose_sample(q, block / q.parts, at);
    kernels::add_share(q, at, block % q.parts, q.parts, sums);
    kernels::fill_part(q, block, at, sums);
    q.report->parts[block].ticket = q.ticket;
  }
}

bool LiveCheck::is_ready() const {
  const auto has_come = [&](const kernels::Bits& word) {
    return __atomic_load_n(&word, __ATOMIC_ACQUIRE) == inquiry_.ticket;
  };
  const kernels::Report& report = *inquiry_.report;
  for (int i = 0; inquiry_.has_fingerprints && i < kernels::kTensors; ++i) {
    for (const kernels::Bits& half : report.fingerprints[i]) {
      if (__atomic_load_n(&half, __ATOMIC_ACQUIRE) >> kernels::kValueBits != inquiry_.ticket) {
        return false;
      }
    }
  }
  return has_come(report.quiet) ||
         std::all_of(report.parts, report.parts + inquiry_.samples * inquiry_.parts,
                     [&](const kernels::Part& part) { return has_come(part.ticket); });
}

kernels::Part LiveCheck::whole_sample(int sample) const {
  const kernels::Part* parts = inquiry_.report->parts + sample * inquiry_.parts;
  kernels::Part whole = parts[0];
  for (int part = 1; part < inquiry_.parts; ++part) {
    for (int i = 0; i < kernels::kSums; ++i) whole.sums[i] += parts[part].sums[i];
  }
  return whole;
}

kernels::Bits LiveCheck::mark(const kernels::Bits* words, int which) const {
  return kernels::read_mark(words[which], inquiry_.ticket);
}

Fingerprints LiveCheck::fingerprints() const {
  Fingerprints found;
  for (int i = 0; i < kernels::kTensors; ++i) {
    const kernels::Bits* halves = inquiry_.report->fingerprints[i];
    if (fingerprinted_[i]) found[role_at(problem_, i)] = mark(halves, 0) << 32 | mark(halves, 1);
  }
  return found;
}

Finding LiveCheck::conclude() const {
  const kernels::Report& report = *inquiry_.report;
  Finding finding;
  if (report.quiet == inquiry_.ticket) return finding;

  double largest_operand = 0, largest_term = 1;
  for (int i = 0; i < kernels::kTensors; ++i) {
    if (i == kernels::result_place(inquiry_.c)) continue;
    if (mark(report.marks.suspect, i)) finding.non_finite.push_back(operand_name(problem_, i));
    if (i == kernels::kBias) continue;
    const double peak = transforms_ ? std::bit_cast<double>(mark(report.marks.peak, i) << 32) : 0;
    largest_operand = std::max(largest_operand, peak);
    largest_term *= peak;
  }
  Precision precision = precision_of(problem_);
  if (problem_.dtype == DType::BFloat16 && operation_of(problem_) == Operation::Forward &&
      !transforms_) {
    precision.tolerance = kBFloat16ForwardTolerance;
  }
  const double leak =
      kTransformLeak * precision.tolerance * largest_term +
      kMostRoundings * precision.smallest * std::sqrt(inquiry_.c.terms) * largest_operand;
  const double brim = (1 - precision.tolerance) * precision.largest;

  std::vector<kernels::Part> samples;
  for (int i = 0; i < inquiry_.samples; ++i) samples.push_back(whole_sample(i));
  if (problem_.dtype == DType::Float32) finding.tf32 = shows_tf32(samples);

  std::vector<Reading> readings;
  bool overflowed = false, overflowed_on_the_way = false;
  finding.vacuous = true;
  for (const kernels::Part& sample : samples) {
    const double sum = sample.sums[kernels::kTruth], truth = sum + sample.bias;
    const double magnitudes = sample.sums[kernels::kMagnitudes];
    finding.vacuous &= magnitudes == 0;
    if (!std::isfinite(sample.value)) {
      // Padding's zeros times Inf, or a transform, carry a NaN further than the filter reaches.
      if (!finding.non_finite.empty()) continue;
      const bool fits = std::abs(truth) < brim;
      if (!fits || std::max(magnitudes, kTransformGain * largest_operand) >= brim) {
        (fits ? overflowed_on_the_way : overflowed) = true;
        continue;
      }
    }
    // Beside a large bias a wrong sum would look small, so the bias is taken out again.
    const double bias = std::max(std::abs(truth), std::abs(sum)) < brim ? sample.bias : 0;
    const double explained = explained_miss(problem_, precision, sample) + leak;
    readings.push_back(
        {sample.value - bias, truth - bias,
         std::max(std::sqrt(sample.sums[kernels::kSquares]), explained / precision.tolerance)});
  }

  const TestResult verdict = judge_samples(precision, readings);
  const auto conclusion = [&](Finding::Kind kind, std::string detail) {
    finding.kind = kind;
    finding.detail = std::move(detail);
    return finding;
  };
  const std::string type = name_of(problem_.dtype);
  if (!readings.empty()) finding.error = verdict.error;
  if (report.lost == inquiry_.ticket || verdict.kind == TestResult::Kind::LostNonFinite) {
    finding.error.reset();
    return conclusion(Finding::Kind::Wrong,
                      "it gave finite numbers where the true result is NaN, Inf or beyond " + type);
  }
  if (verdict.kind == TestResult::Kind::MadeNonFinite) {
    finding.error.reset();
    return conclusion(Finding::Kind::Wrong, "it gave NaN or Inf where the true result is finite");
  }
  if (verdict.kind != TestResult::Kind::Right)
    return conclusion(Finding::Kind::Wrong, verdict.fault);
  if (!finding.non_finite.empty()) {
    std::string names;
    for (const std::string& name : finding.non_finite)
      names += (names.empty() ? "" : " and ") + name;
    return conclusion(Finding::Kind::Inherited, "its " + names + " already held NaN or Inf");
  }
  if (overflowed) {
    return conclusion(Finding::Kind::Overflow, "the true result does not fit " + type);
  }
  if (overflowed_on_the_way) {
    return conclusion(Finding::Kind::Overflow, "a part of its sum does not fit " + type);
  }
  return finding;
}

}  // namespace convscope
