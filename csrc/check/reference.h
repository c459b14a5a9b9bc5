// The judgment behind the result check: a problem and its tensors go in, and a verdict comes out.
// It knows nothing of where the tensors came from, and every limit in it is relative.
#pragma once

#include <vector>

#include "check/reference_kernels.h"
#include "core/notes.h"
#include "gpu/launcher.h"
#include "gpu/memory.h"

namespace convscope {

std::string reference_source();
Kernel reference_kernel(const char* name);
constexpr unsigned kReferenceBlocks = 2048, kReferenceThreads = 256;  // to stride over an array

struct TestResult {
  enum class Kind {
    Right,
    Inaccurate,
    MadeNonFinite,  // a NaN or Inf where the truth is finite, as an unwritten element would be
    LostNonFinite,  // a finite number where the truth is NaN, Inf, or too large for the type
    Trespassed,     // it wrote outside its own memory, which only guard bytes can tell
  };

  Kind kind = Kind::Right;
  double error = 0;   // relative L2 distance from the float64 reference, over the samples
  std::string fault;  // in words; empty if it is right
  Notes notes = 0;    // what the check has found out about the algorithm

  Json to_json() const;
};

// Where a problem's tensors lie, by Role. Operands may have any strides; the result has no gaps.
struct Layout {
  static Layout packed(const Problem& problem);

  std::array<Shape, 3> strides;
};

int64_t terms_per_element(const Problem& problem);
kernels::Convolution convolution_of(const Problem& p, const Pointers& data, const Layout& layout);

struct Precision {
  // This tells wrong from imprecise. Sound algorithms stay well below it, FFT and Winograd
  // included; the wrong ones known are off by half or more.
  double tolerance;
  double smallest, largest;  // what the type can hold, allowing for flushing to zero
};
Precision precision_of(const Problem& problem);

// One element of a result, beside what it should be.
struct Reading {
  double value, truth;
  double usual;  // what a sum of such terms usually comes to, whatever cancels in this one
};
TestResult judge_samples(const Precision& precision, const std::vector<Reading>& readings);

// A float64 convolution, at sampled positions that include borders and corners.
class Reference {
 public:
  // Reads the operands and a forward's bias, which must hold the same values whenever a result is
  // judged.
  Reference(const Problem& problem, const Pointers& operands, const Layout& layout, Place place);

  TestResult judge(const void* result) const;

 private:
  using Offsets = std::vector<kernels::Index>;

  std::vector<kernels::Truth> truths_at(const Offsets& offsets) const;
  void add_bias(const Offsets& offsets, std::vector<kernels::Truth>& truths) const;
  std::vector<double> values_at(const kernels::Array& result, const Offsets& offsets) const;
  std::optional<kernels::Index> first_non_finite(const kernels::Array& result) const;

  Problem problem_;
  Place place_;
  kernels::Convolution convolution_;
  kernels::Array bias_;  // with no data, if the result includes none
  Offsets offsets_;
  std::vector<kernels::Truth> truths_;
};

}  // namespace convscope
