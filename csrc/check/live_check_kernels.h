// The check of a job's own tensors. Like kernels.h, which NVRTC is given just before it, this file
// is compiled for the host and for the GPU.
//
// The host never waits, so it cannot look at one stage before it starts the next. All three are
// queued for every call, and the later two return at once unless they have something to do:
//
// 1. The scan reads whole tensors at the speed of memory, and raises an alarm at any NaN or Inf.
//    While fingerprints are taken, the kernel of fingerprint_kernels.h does that.
// 2. The survey finds where one lies in each tensor, and each tensor's largest finite magnitude.
// 3. The sampling works out some elements in float64, and reports to the host's memory.
#pragma once

#ifndef __CUDACC_RTC__
#include "check/reference_kernels.h"
#endif

// For loops that hold 64-bit divisions, whose copies would take seconds to compile.
#ifdef __CUDACC_RTC__
#define CONVSCOPE_ROLLED _Pragma("unroll 1")
#else
#define CONVSCOPE_ROLLED
#endif

namespace convscope::kernels {

enum { kX, kW, kY, kBias, kTensors };
constexpr int kLiveCheckThreads = 256, kMostParts = 1024;

// Each word carries its live check's ticket above its value. Tickets only grow, so nothing is
// cleared between live checks, and a word with an older ticket is empty.
constexpr int kValueBits = 41;
struct Marks {
  Bits alarm;
  Bits suspect[kTensors];       // 1 + the place of the last element that is not finite
  Bits peak[kTensors];          // the upper half of a double
  Bits fingerprints[kTensors];  // sums, with no ticket: they are zero between live checks
};

// Over some of one element's terms.
enum { kTruth, kSquares, kMagnitudes, kIfFlushed, kIfRounded, kIfTruncated, kSums };
struct Part {
  double sums[kSums];
  double value, bias;  // what the result holds there, and the bias that belongs in it
  Bits ticket;         // written last
};

struct Report {
  Bits quiet;  // the ticket, if there was nothing to sample
  Bits lost;   // the ticket, if a finite element depends on an operand's NaN or Inf
  Bits fingerprints[kTensors][2];  // in halves, each under the ticket
  Marks marks;
  Part parts[kMostParts];
};

struct Inquiry {
  Convolution c;
  Tensor bias;          // along the channels; with no elements if there is none
  int dense[kTensors];  // with no gaps or repeats, so that a place is an offset
  int must_survey, must_sample;
  int has_fingerprints;
  int samples, parts;  // one block for each part of each sample
  Bits ticket, seed;
  Marks* marks;
  Report* report;
};

// The scan. Its tensors are dense and aligned to a chunk.

struct alignas(16) Chunk {
  unsigned word[4];
};
constexpr int kChunksForAThread = 4;

struct Scan {
  Array arrays[kTensors];
  Index end[kTensors];  // the block after each array's last
  Bits ticket;
  Marks* marks;
};

CONVSCOPE_SHARED int bytes_of(int dtype) {
  return dtype == kFloat64 ? 8 : dtype == kFloat32 ? 4 : 2;
}

// Adding one to an exponent of all ones carries into the sign's place.
CONVSCOPE_SHARED bool holds_non_finite(const Chunk& chunk, int dtype) {
  const unsigned exponents = dtype == kFloat16    ? 0x7C007C00u
                             : dtype == kBFloat16 ? 0x7F807F80u
                             : dtype == kFloat32  ? 0x7F800000u
                                                  : 0x7FF00000u;
  const unsigned ones = exponents & ~(exponents << 1), signs = exponents << 1 & ~exponents;
  unsigned carried = 0;
  for (int i = 0; i < 4; ++i) {
    if (i % 2 || dtype != kFloat64) carried |= (chunk.word[i] & exponents) + ones;
  }
  return carried & signs;
}

CONVSCOPE_SHARED bool scan_share(const Array a, Index block, int thread) {
  const int in_chunk = sizeof(Chunk) / bytes_of(a.dtype);
  const Index chunks = a.count >> (in_chunk == 8 ? 3 : in_chunk / 2);
  Chunk held[kChunksForAThread] = {};
  for (int i = 0; i < kChunksForAThread; ++i) {
    const Index at = (block * kChunksForAThread + i) * kLiveCheckThreads + thread;
    if (at < chunks) held[i] = static_cast<const Chunk*>(a.data)[at];
  }
  bool found = false;
  for (int i = 0; i < kChunksForAThread; ++i) found |= holds_non_finite(held[i], a.dtype);
  const Index left_over = chunks * in_chunk + thread;
  return found || (block == 0 && left_over < a.count && !is_finite(load(a, left_over)));
}

// From the end, which the convolution has just left in the cache, to the start, which is read next.
CONVSCOPE_SHARED void scan(const Scan& s, Index block, int thread) {
  int which = 0;
  while (block >= s.end[which]) ++which;
  if (scan_share(s.arrays[which], s.end[which] - 1 - block, thread)) s.marks->alarm = s.ticket;
}

// The survey.

CONVSCOPE_SHARED const Tensor& tensor_of(const Inquiry& q, int which) {
  return which == kX ? q.c.x : which == kW ? q.c.w : which == kY ? q.c.y : q.bias;
}

CONVSCOPE_SHARED int result_place(const Convolution& c) {
  return c.operation == kForward ? kY : c.operation == kBackwardData ? kX : kW;
}

CONVSCOPE_SHARED void count_through(const Tensor& t, Index place, Index* at) {
  for (int d = 4; d >= 0; --d) {
    at[d] = place % t.size[d];
    place /= t.size[d];
  }
}

CONVSCOPE_SHARED Bits read_mark(Bits word, Bits ticket) {
  return word >> kValueBits == ticket ? word & ((1ull << kValueBits) - 1) : 0;
}

CONVSCOPE_SHARED void raise_mark(Bits* word, Bits ticket, Bits value) {
  const Bits marked = ticket << kValueBits | value;
  if (!value || marked <= *static_cast<volatile Bits*>(word)) return;
#ifdef __CUDACC_RTC__
  atomicMax(word, marked);
#else
  *word = marked;
#endif
}

CONVSCOPE_SHARED void survey(const Inquiry& q, Index first, Index step) {
  if (!q.must_survey && q.marks->alarm != q.ticket) return;
  CONVSCOPE_ROLLED
  for (int which = 0; which < kTensors; ++which) {
    const Tensor& t = tensor_of(q, which);
    Bits suspect = 0, peak = 0;
    for (Index place = first; place < t.array.count; place += step) {
      Index at[5];
      if (!q.dense[which]) count_through(t, place, at);
      const double value = q.dense[which] ? load(t.array, place) : element(t, at);
      const Bits magnitude = same_bits<Bits>(value) << 1 >> 33;
      if (magnitude >= 0x7FF00000) {
        suspect = place + 1;
      } else if (magnitude > peak) {
        peak = magnitude;
      }
    }
    raise_mark(&q.marks->suspect[which], q.ticket, suspect);
    raise_mark(&q.marks->peak[which], q.ticket, peak);
  }
}

// The sampling.

CONVSCOPE_SHARED bool has_to_sample(const Inquiry& q) {
  bool found = false;
  for (int which = 0; which < kTensors; ++which) {
    found |= q.marks->suspect[which] >> kValueBits == q.ticket;
  }
  return found || q.must_sample;
}

CONVSCOPE_SHARED bool find_suspect(const Inquiry& q, int which, Index* at) {
  const Index place = Index(read_mark(q.marks->suspect[which], q.ticket)) - 1;
  if (place < 0) return false;
  if (q.dense[which]) {
    locate(tensor_of(q, which), place, at);
  } else {
    count_through(tensor_of(q, which), place, at);
  }
  return true;
}

// Every element, if there are few enough. Otherwise a NaN or Inf of the result with the channels
// beside it, the first and last elements, the other corners if there is room, and a scatter, of
// which a quarter is pushed to the edges.
CONVSCOPE_SHARED void choose_sample(const Inquiry& q, int sample, Index* at) {
  const Tensor& t = result_of(q.c);
  if (t.array.count == q.samples) return count_through(t, sample, at);
  const Bits seed = 8 * (q.seed * kMostParts + sample);
  if (sample % 4 == 3 && find_suspect(q, result_place(q.c), at)) {
    if (sample > 3) at[1] = scramble(seed) % t.size[1];
    return;
  }
  const int corner = sample == 1 ? 31 : sample % 2 == 0 && sample < 62 ? sample / 2 : -1;
  for (int d = 0; d < 5; ++d) {
    const Bits draw = scramble(seed + d);
    if (corner >= 0 && (sample < 2 || q.samples >= 128)) {
      at[d] = (corner >> d & 1) * (t.size[d] - 1);
    } else {
      at[d] = sample % 4 == 0 && draw >> 63 ? (draw >> 62 & 1) * (t.size[d] - 1) : draw % t.size[d];
    }
  }
}

// An operand as hardware may read it: with no subnormal numbers, and with TF32's ten bits.
CONVSCOPE_SHARED double flushed(double value) {
  return value < 0x1p-126 && value > -0x1p-126 ? 0 : value;
}

CONVSCOPE_SHARED double as_tf32(double value, Bits round_up) {
  if (!is_finite(value)) return value;
  return same_bits<double>((same_bits<Bits>(value) + (round_up << 41)) >> 42 << 42);
}

CONVSCOPE_SHARED void add_share(const Inquiry& q, const Index* at, Index first, Index step,
                                double* sums) {
  CONVSCOPE_ROLLED
  for (Index i = first; i < q.c.terms; i += step) {
    const Factors f = term(q.c, at, i);
    const double product = f.a * f.b;
    sums[kTruth] += product;
    sums[kSquares] += product * product;
    sums[kMagnitudes] += product < 0 ? -product : product;
    sums[kIfFlushed] += q.c.w.array.dtype == kFloat64 ? product : flushed(f.a) * flushed(f.b);
    if (q.c.w.array.dtype != kFloat32) continue;
    sums[kIfRounded] += as_tf32(f.a, 1) * as_tf32(f.b, 1);
    sums[kIfTruncated] += as_tf32(flushed(f.a), 0) * as_tf32(flushed(f.b), 0);
  }
}

// Given a position in one of x, w and y, fills in positions in the other two that meet it in one
// product. False if there are none, as for an input that the stride steps over.
CONVSCOPE_SHARED bool complete_term(const Convolution& c, int given, Bits seed, Index (*at)[5]) {
  Index *x = at[kX], *w = at[kW], *y = at[kY];
  const Index inputs = c.w.size[1], outputs = c.w.size[0] / c.groups;
  x[0] = y[0] = given == kX ? x[0] : given == kY ? y[0] : Index(scramble(seed) % c.x.size[0]);
  const Bits channel = scramble(seed + 1);
  if (given == kX) {
    w[1] = x[1] % inputs;
    y[1] = w[0] = x[1] / inputs * outputs + channel % outputs;
  } else {
    if (given == kY) w[1] = channel % inputs;
    y[1] = w[0] = given == kY ? y[1] : w[0];
    x[1] = w[0] / outputs * inputs + w[1];
  }
  CONVSCOPE_ROLLED
  for (int d = 2; d < 5; ++d) {
    const Index choices = given == kW ? c.y.size[d] : c.w.size[d];
    const Index stride = c.stride[d - 2], start = scramble(seed + d) % choices;
    bool met = false;
    CONVSCOPE_ROLLED
    for (Index i = 0; i < choices && !met; ++i) {
      (given == kW ? y : w)[d] = (start + i) % choices;
      const Index shift = w[d] * c.dilation[d - 2] - c.padding[d - 2];
      if (given == kX) {
        y[d] = (x[d] - shift) / stride;
        met = y[d] >= 0 && y[d] < c.y.size[d] && y[d] * stride + shift == x[d];
      } else {
        x[d] = y[d] * stride + shift;
        met = x[d] >= 0 && x[d] < c.x.size[d];
      }
    }
    if (!met) return false;
  }
  return true;
}

// No sum is needed to know that an element which depends on a NaN or Inf cannot be finite.
CONVSCOPE_SHARED bool finds_a_loss(const Inquiry& q, int thread) {
  const int result = result_place(q.c);
  const Tensor& t = result_of(q.c);
  CONVSCOPE_ROLLED
  for (int which = 0; which < kTensors; ++which) {
    Index at[kTensors][5];
    if (which == result || !find_suspect(q, which, at[which])) continue;
    const Bits seed = 8 * (q.seed * kMostParts + thread);
    if (which == kBias) {
      count_through(t, scramble(seed) % t.array.count, at[result]);
      at[result][1] = at[kBias][1];
    } else if (!complete_term(q.c, which, seed, at)) {
      continue;
    }
    if (is_finite(element(t, at[result]))) return true;
  }
  return false;
}

// Each word says itself that it has come, which spares a fence on every call.
CONVSCOPE_SHARED void report_fingerprint(const Inquiry& q, int which) {
  const Bits sum = q.marks->fingerprints[which];
  q.marks->fingerprints[which] = 0;
  q.report->fingerprints[which][0] = q.ticket << kValueBits | sum >> 32;
  q.report->fingerprints[which][1] = q.ticket << kValueBits | unsigned(sum);
}

// All but the ticket.
CONVSCOPE_SHARED void fill_part(const Inquiry& q, int block, const Index* at, const double* sums) {
  Part& part = q.report->parts[block];
  for (int i = 0; i < kSums; ++i) part.sums[i] = sums[i];
  part.value = element(result_of(q.c), at);
  part.bias = q.bias.array.count ? load(q.bias.array, at[1] * q.bias.stride[1]) : 0;
  if (block == 0) q.report->marks = *q.marks;
}

#ifdef __CUDACC_RTC__

// Without this, each thread would copy the arguments before it could return.
#if __CUDA_ARCH__ >= 700
#define CONVSCOPE_IN_PLACE const __grid_constant__
#else
#define CONVSCOPE_IN_PLACE const
#endif

extern "C" __global__ void __launch_bounds__(kLiveCheckThreads)
    convscope_check_scan(CONVSCOPE_IN_PLACE Scan s) {
  scan(s, blockIdx.x, threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kLiveCheckThreads)
    convscope_check_range(CONVSCOPE_IN_PLACE Inquiry q) {
  survey(q, first_index(), index_step());
}

extern "C" __global__ void __launch_bounds__(kLiveCheckThreads)
    convscope_check_sample(CONVSCOPE_IN_PLACE Inquiry q) {
  if (q.has_fingerprints && first_index() < kTensors) report_fingerprint(q, threadIdx.x);
  if (!has_to_sample(q)) {
    if (first_index() == 0) q.report->quiet = q.ticket;
    return;
  }
  __shared__ double totals[kSums];
  if (threadIdx.x < kSums) totals[threadIdx.x] = 0;
  __syncthreads();
  Index at[5];
  double sums[kSums] = {};
  choose_sample(q, blockIdx.x / q.parts, at);
  add_share(q, at, Index(blockIdx.x % q.parts) * kLiveCheckThreads + threadIdx.x,
            Index(q.parts) * kLiveCheckThreads, sums);
  for (int i = 0; i < kSums; ++i) {
    for (int gap = 16; gap; gap /= 2) sums[i] += __shfl_down_sync(~0u, sums[i], gap);
    if (threadIdx.x % 32 == 0) atomicAdd(&totals[i], sums[i]);
  }
  const bool lost = __syncthreads_or(blockIdx.x == 0 && finds_a_loss(q, threadIdx.x));
  if (threadIdx.x != 0) return;
  if (lost) q.report->lost = q.ticket;
  fill_part(q, blockIdx.x, at, totals);
  __threadfence_system();
  *static_cast<volatile Bits*>(&q.report->parts[blockIdx.x].ticket) = q.ticket;
}

#endif

}  // namespace convscope::kernels
