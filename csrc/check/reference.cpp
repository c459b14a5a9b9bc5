#include "check/reference.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/operation.h"

namespace convscope {
namespace {

using kernels::Index;

// The reference costs samples times terms, which is held near a budget of some milliseconds.
constexpr int64_t kMostSamples = 8192, kFewestSamples = 128;
constexpr int64_t kGpuProducts = int64_t{1} << 27, kCpuProducts = int64_t{1} << 21;
// A few wrong elements barely move a norm. Rounding puts none this many tolerances off.
constexpr double kTolerancesForOneElement = 5;

// Every element, if there are few enough. Otherwise the first, the last and a scatter, of which a
// quarter is pushed to the edges: tiling goes wrong there, and they are few.
std::vector<Index> sample_offsets(const kernels::Tensor& t, Index wanted) {
  std::vector<Index> offsets(std::min(wanted, t.array.count));
  if (t.array.count <= wanted) {
    std::iota(offsets.begin(), offsets.end(), 0);
    return offsets;
  }
  offsets[1] = t.array.count - 1;
  for (Index sample = 2; sample < wanted; ++sample) {
    for (int d = 0; d < 5; ++d) {
      const kernels::Bits draw = kernels::scramble(5 * sample + d);
      const bool at_edge = sample % 4 == 0 && draw >> 63;
      const Index at = at_edge ? (draw >> 62 & 1) * (t.size[d] - 1) : draw % t.size[d];
      offsets[sample] += at * t.stride[d];
    }
  }
  return offsets;
}

template <class T>
std::shared_ptr<void> copied_to(const Place& place, const std::vector<T>& values) {
  const auto block = place.allocate(values.size() * sizeof(T));
  place.write(block.get(), values.data(), values.size() * sizeof(T));
  return block;
}

// Gives `launch` a copy of the values on the GPU, and brings them back.
template <class T, class Launch>
void update_on_gpu(const Place& place, std::vector<T>& values, Launch launch) {
  const auto block = copied_to(place, values);
  launch(block.get());
  place.read(values.data(), block.get(), values.size() * sizeof(T));
}

}  // namespace

std::string reference_source() {
  return
#include "base_kernels_source.inc"
#include "reference_kernels_source.inc"
      ;
}

Kernel reference_kernel(const char* name) {
  return Module::cached("reference", "", reference_source)[name];
}

Precision precision_of(const Problem& problem) {
  switch (problem.dtype) {
    case DType::BFloat16:
      return {0.1, FLT_MIN, 0x1.FEp127};
    case DType::Float16:
      return {0.02, 0x1p-24, 65504};
    case DType::Float32:
      return {problem.allow_tf32 ? 0.01 : 1e-3, FLT_MIN, FLT_MAX};
    default:
      return {1e-9, DBL_MIN, DBL_MAX};
  }
}

kernels::Convolution convolution_of(const Problem& p, const Pointers& data, const Layout& layout) {
  const auto tensor = [&](Role role) {
    kernels::Tensor t{
        {data[role], p.elements(role), static_cast<int>(p.dtype)}, {1, 1, 1, 1, 1}, {}};
    std::ranges::copy(p.shape(role), t.size);
    std::ranges::copy(layout.strides[role], t.stride);
    return t;
  };
  kernels::Convolution c{};
  c.x = tensor(x_role(p));
  c.w = tensor(kWeight);
  c.y = tensor(y_role(p));
  std::ranges::copy(p.stride, c.stride);
  std::ranges::copy(p.padding, c.padding);
  std::ranges::copy(p.dilation, c.dilation);
  c.groups = p.groups;
  c.terms = terms_per_element(p);
  c.operation = static_cast<int>(operation_of(p));
  return c;
}

TestResult judge_samples(const Precision& precision, const std::vector<Reading>& readings) {
  // Where terms cancel, rounding errors keep the size of the terms. So the yardstick is the larger
  // of the truth and of what a sum of such terms usually comes to.
  struct Sample {
    double miss, truth, usual;
  };
  std::vector<Sample> samples;
  bool made = false, lost = false;
  double unit = DBL_MIN;  // keeps squares within range
  for (const auto& [value, truth, spread] : readings) {
    const double fill = std::abs(truth) / precision.largest;
    if (!(fill < 1 - precision.tolerance)) {
      lost |= std::isfinite(value) && !(fill < 1 + precision.tolerance);
    } else if (!std::isfinite(value)) {
      made = true;
    } else {
      const double usual = std::isfinite(spread) ? spread : 0;
      const double miss = std::max(std::abs(value - truth) - precision.smallest, 0.0);
      samples.push_back({miss, std::abs(truth), usual});
      unit = std::max({unit, miss, std::abs(truth), usual});
    }
  }
  const auto root_mean_square = [&](double Sample::* part) {
    double sum = 0;
    for (const Sample& sample : samples) sum += std::pow(sample.*part / unit, 2);
    return unit * std::sqrt(sum / std::max<size_t>(samples.size(), 1));
  };
  const double typical =
      std::max({root_mean_square(&Sample::truth), root_mean_square(&Sample::usual), DBL_MIN});
  const double error = std::min<double>(root_mean_square(&Sample::miss) / typical, FLT_MAX);
  double worst = 0;
  for (const auto& [miss, truth, usual] : samples) {
    worst = std::max(worst, miss / std::max({truth, usual, typical}));
  }

  using Kind = TestResult::Kind;
  if (lost) {
    return {Kind::LostNonFinite, error, "it gave finite numbers where the result is NaN or Inf"};
  }
  if (made) {
    return {Kind::MadeNonFinite, error, "it left NaN, Inf or unwritten elements in its result"};
  }
  if (error > precision.tolerance) {
    return {Kind::Inaccurate, error,
            "its relative error against float64 is " + Json(error).text() + ", over the limit of " +
                Json(precision.tolerance).text()};
  }
  if (worst > kTolerancesForOneElement * precision.tolerance) {
    return {Kind::Inaccurate, error,
            "some of its elements have a relative error against float64 of " + Json(worst).text()};
  }
  return {Kind::Right, error, ""};
}

Json TestResult::to_json() const {
  return Json::object(
      {{"error", error}, {"fault", Json::or_null(fault)}, {"notes", note_names(notes)}});
}

Layout Layout::packed(const Problem& problem) {
  return {{problem.strides(kInput), problem.strides(kWeight), problem.strides(kOutput)}};
}

int64_t terms_per_element(const Problem& p) {
  const Shape w = p.shape(kWeight);
  switch (operation_of(p)) {
    case Operation::Forward:
      return p.elements(kWeight) / w[0];
    case Operation::BackwardData:
      return p.elements(kWeight) / w[1] / p.groups;
    default:
      return p.elements(y_role(p)) / w[0];
  }
}

Reference::Reference(const Problem& problem, const Pointers& operands, const Layout& layout,
                     Place place)
    : problem_(problem),
      place_(std::move(place)),
      convolution_(convolution_of(problem, operands, layout)),
      bias_{problem.has_bias() && problem.pass == Pass::Forward ? operands[kBias] : nullptr,
            problem.elements(kBias), static_cast<int>(problem.dtype)} {
  const int64_t affordable = (place_.gpu ? kGpuProducts : kCpuProducts) / convolution_.terms;
  offsets_ = sample_offsets(kernels::result_of(convolution_),
                            std::clamp(affordable, kFewestSamples, kMostSamples));
  truths_ = truths_at(offsets_);
}

std::vector<kernels::Truth> Reference::truths_at(const Offsets& offsets) const {
  std::vector<kernels::Truth> truths(offsets.size());
  if (place_.gpu) {
    const auto where = copied_to(place_, offsets);
    update_on_gpu(place_, truths, [&](void* sums) {
      reference_kernel("convscope_reference")(offsets.size(), kReferenceThreads, place_.stream,
                                              convolution_, where.get(), sums);
    });
  } else {
    std::ranges::transform(offsets, truths.begin(),
                           [&](Index at) { return kernels::add_terms(convolution_, at, 0, 1); });
  }
  if (bias_.data) add_bias(offsets, truths);
  return truths;
}

void Reference::add_bias(const Offsets& offsets, std::vector<kernels::Truth>& truths) const {
  Offsets channels;
  for (const Index offset : offsets) {
    Index at[5];
    kernels::locate(kernels::result_of(convolution_), offset, at);
    channels.push_back(at[1]);
  }
  const std::vector<double> terms = values_at(bias_, channels);
  for (size_t i = 0; i < truths.size(); ++i) {
    truths[i].value += terms[i];
    truths[i].squares += terms[i] * terms[i];
  }
}

std::vector<double> Reference::values_at(const kernels::Array& result,
                                         const Offsets& offsets) const {
  std::vector<double> values(offsets.size());
  if (place_.gpu) {
    const auto where = copied_to(place_, offsets);
    update_on_gpu(place_, values, [&](void* gathered) {
      reference_kernel("convscope_gather")(
          offsets.size() / kReferenceThreads + 1, kReferenceThreads, place_.stream, result,
          static_cast<Index>(offsets.size()), where.get(), gathered);
    });
  } else {
    std::ranges::transform(offsets, values.begin(),
                           [&](Index at) { return kernels::load(result, at); });
  }
  return values;
}

std::optional<Index> Reference::first_non_finite(const kernels::Array& result) const {
  std::vector<Index> first = {place_.gpu ? result.count : 0};
  if (place_.gpu) {
    update_on_gpu(place_, first, [&](void* lowest) {
      reference_kernel("convscope_scan")(kReferenceBlocks, kReferenceThreads, place_.stream, result,
                                         lowest);
    });
  } else {
    while (first[0] < result.count && kernels::is_finite(kernels::load(result, first[0]))) {
      ++first[0];
    }
  }
  return first[0] < result.count ? std::optional(first[0]) : std::nullopt;
}

TestResult Reference::judge(const void* data) const {
  kernels::Array result = kernels::result_of(convolution_).array;
  result.data = const_cast<void*>(data);
  Offsets offsets = offsets_;
  std::vector<kernels::Truth> truths = truths_;
  // Every element is scanned, and the first NaN or Inf becomes a sample: it may be the truth.
  if (const auto suspect = first_non_finite(result)) {
    offsets.push_back(*suspect);
    truths.push_back(truths_at({*suspect}).front());
  }
  std::vector<Reading> readings;
  for (const double value : values_at(result, offsets)) {
    const kernels::Truth& truth = truths[readings.size()];
    readings.push_back({value, truth.value, std::sqrt(truth.squares)});
  }
  return judge_samples(precision_of(problem_), readings);
}

}  // namespace convscope
