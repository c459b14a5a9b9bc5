// Test data and the float64 reference: compiled by the host for CPU problems, and by NVRTC for
// GPUs.
#pragma once

#ifndef __CUDACC_RTC__
#include "gpu/base_kernels.h"
#endif

namespace convscope::kernels {

// Numbered as DType and Operation are.
enum { kFloat32, kFloat16, kBFloat16, kFloat64 };
enum { kForward, kBackwardData, kBackwardFilter };

struct Array {
  void* data;
  Index count;
  int dtype;
};

// Always five-dimensional: missing spatial axes have size 1.
struct Tensor {
  Array array;
  Index size[5], stride[5];
};

struct Convolution {
  Tensor x, w, y;
  Index stride[3], padding[3], dilation[3];
  Index groups;
  Index terms;  // products that add up to one element of the result
  int operation;
};

template <class To, class From>
CONVSCOPE_SHARED To same_bits(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

CONVSCOPE_SHARED double load(const Array& a, Index i) {
  if (a.dtype == kFloat64) return static_cast<const double*>(a.data)[i];
  if (a.dtype == kFloat32) return static_cast<const float*>(a.data)[i];
  const unsigned bits = static_cast<const unsigned short*>(a.data)[i];
  if (a.dtype == kBFloat16) return same_bits<float>(bits << 16);
  const unsigned exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude =
      exponent == 0
          ? fraction * 0x1p-24f
          : same_bits<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -magnitude : magnitude;
}

// Rounds towards zero.
CONVSCOPE_SHARED void store(const Array& a, Index i, double value) {
  const unsigned bits = same_bits<unsigned>(static_cast<float>(value));
  if (a.dtype == kFloat64) {
    static_cast<double*>(a.data)[i] = value;
  } else if (a.dtype == kFloat32) {
    static_cast<unsigned*>(a.data)[i] = bits;
  } else if (a.dtype == kBFloat16) {
    static_cast<unsigned short*>(a.data)[i] = bits >> 16;
  } else {
    const int exponent = static_cast<int>(bits >> 23 & 255) - 112;
    const unsigned magnitude = value != value   ? 0x7E00
                               : exponent >= 31 ? 0x7C00
                               : exponent > 0
                                   ? exponent << 10 | (bits >> 13 & 1023)
                                   : static_cast<unsigned>((value < 0 ? -value : value) * 0x1p24);
    static_cast<unsigned short*>(a.data)[i] = (bits >> 16 & 0x8000) | magnitude;
  }
}

// Made-up values, from the index alone: no random state is read or changed.
struct Pattern {
  Bits seed;
  double mean, spread;  // uniform within `spread` of `mean`
  int rectified;        // negative values become zero
  // If there are `channels`, each `period` elements long, they are in turn negated, kept and NaN.
  Index period, channels;
};

CONVSCOPE_SHARED double made_up(const Pattern& p, Index i) {
  const double value = p.mean + ((scramble(i + (p.seed << 48)) >> 11) * 0x1p-52 - 1) * p.spread;
  if (p.rectified && value < 0) return 0;
  const int turn = p.channels ? i / p.period % p.channels % 3 : 1;
  return turn == 0 ? -value : turn == 1 ? value : same_bits<double>(0x7FF8ull << 48);
}

CONVSCOPE_SHARED bool is_finite(double value) { return value - value == 0; }

CONVSCOPE_SHARED const Tensor& result_of(const Convolution& c) {
  return c.operation == kForward ? c.y : c.operation == kBackwardData ? c.x : c.w;
}

// A tensor with no data is all ones. That makes a bias's gradient a filter's gradient.
CONVSCOPE_SHARED double element(const Tensor& t, const Index* at) {
  Index offset = 0;
  for (int d = 0; d < 5; ++d) offset += at[d] * t.stride[d];
  return t.array.data ? load(t.array, offset) : 1;
}

// The position of the element at this offset, in a tensor with no gaps.
CONVSCOPE_SHARED void locate(const Tensor& t, Index offset, Index* at) {
  for (int d = 0; d < 5; ++d) at[d] = t.size[d] == 1 ? 0 : offset / t.stride[d] % t.size[d];
}

struct Factors {
  double a, b;
};

// Of one product of the sum that defines the result's element `at`.
CONVSCOPE_SHARED Factors term(const Convolution& c, const Index* at, Index which) {
  Index x[5], w[5], y[5];
  for (int d = 0; d < 5; ++d) x[d] = w[d] = y[d] = at[d];
  const Tensor& walked = c.operation == kBackwardFilter ? c.y : c.w;
  Index* position = c.operation == kBackwardFilter ? y : w;
  for (int d = 4; d >= 2; --d) {
    position[d] = which % walked.size[d];
    which /= walked.size[d];
  }
  const Index inputs = c.w.size[1], outputs = c.w.size[0] / c.groups;  // channels of one group

  if (c.operation == kBackwardData) {
    w[1] = x[1] % inputs;
    y[1] = w[0] = x[1] / inputs * outputs + which;
    for (int d = 0; d < 3; ++d) {
      const Index reach = x[d + 2] + c.padding[d] - w[d + 2] * c.dilation[d];
      y[d + 2] = reach / c.stride[d];
      if (reach < 0 || reach % c.stride[d] || y[d + 2] >= c.y.size[d + 2]) return {0, 0};
    }
    return {element(c.y, y), element(c.w, w)};
  }
  if (c.operation == kForward) {
    w[0] = y[1];
    w[1] = which;
  } else {
    x[0] = y[0] = which;
    y[1] = w[0];
  }
  x[1] = w[0] / outputs * inputs + w[1];
  for (int d = 0; d < 3; ++d) {
    x[d + 2] = y[d + 2] * c.stride[d] - c.padding[d] + w[d + 2] * c.dilation[d];
    if (x[d + 2] < 0 || x[d + 2] >= c.x.size[d + 2]) return {0, 0};
  }
  return {element(c.x, x), c.operation == kForward ? element(c.w, w) : element(c.y, y)};
}

// What one element of the result should be, and the sum of the squares of its terms.
struct Truth {
  double value, squares;
};

// Over every `step`th term, from `first`.
CONVSCOPE_SHARED Truth add_terms(const Convolution& c, Index offset, Index first, Index step) {
  Index at[5];
  locate(result_of(c), offset, at);
  Truth truth = {0, 0};
  for (Index i = first; i < c.terms; i += step) {
    const Factors factors = term(c, at, i);
    const double product = factors.a * factors.b;
    truth.value += product;
    truth.squares += product * product;
  }
  return truth;
}

#ifdef __CUDACC_RTC__

extern "C" __global__ void convscope_fill(Array a, Pattern pattern) {
  for (Index i = first_index(); i < a.count; i += index_step()) store(a, i, made_up(pattern, i));
}

// One block a sample. `truths` starts at zero.
extern "C" __global__ void convscope_reference(Convolution c, const Index* offsets, Truth* truths) {
  if (threadIdx.x >= c.terms) return;
  const Truth part = add_terms(c, offsets[blockIdx.x], threadIdx.x, blockDim.x);
  atomicAdd(&truths[blockIdx.x].value, part.value);
  atomicAdd(&truths[blockIdx.x].squares, part.squares);
}

extern "C" __global__ void convscope_gather(Array a, Index samples, const Index* offsets,
                                            double* values) {
  if (first_index() < samples) values[first_index()] = load(a, offsets[first_index()]);
}

// Lowers `first` to the offset of the first element that is not finite.
extern "C" __global__ void convscope_scan(Array a, Bits* first) {
  for (Index i = first_index(); i < a.count; i += index_step()) {
    if (is_finite(load(a, i))) continue;
    atomicMin(first, Bits(i));
    return;
  }
}

#endif

}  // namespace convscope::kernels
