// Adds a bias, and sums its gradient, in either layout. Sizes are arguments.
//
// A tensor is seen as (outer, channels, plane): channels-last is a plane of one element. The order
// of every sum follows from the shape and the address alone.
#pragma once

#ifndef __CUDACC_RTC__
#include "kernels/common/element_kernels.h"
#endif

namespace convscope::elements {

// In place. Both tensors start on a vector.
struct AddBias {
  static constexpr int kPhases = 1, kVectorsHeld = 4;
  static constexpr const char* kName = "convscope_add_bias";

  void* data;
  const void* bias;
  Offset count, plane;
  unsigned channels;

  template <class T>
  CONVSCOPE_INLINE void step(int, unsigned block, int thread, void*) const {
    constexpr int lanes = kLanes<T>, most = kVectorsHeld * kBlockThreads * lanes;
    const Offset first = Offset(block) * most;
    const int length = least<Offset>(count - first, most);
    T* const start = static_cast<T*>(data) + first;
    const T* const biases = static_cast<const T*>(bias);
    Vector<T> held[kVectorsHeld];
    CONVSCOPE_UNROLLED for (int i = 0; i < kVectorsHeld; ++i) {
      const int at = (i * kBlockThreads + thread) * lanes;
      if (at < length) held[i] = vector_at(start + at);
    }
    // Within a block, a long plane may as well be a shorter one that ends at the same place.
    const Offset planes = first / plane;
    const unsigned span = least<Offset>(plane, 1 << 30), first_channel = planes % channels;
    const unsigned done = span - least<Offset>((planes + 1) * plane - first, span);

    CONVSCOPE_UNROLLED for (int i = 0; i < kVectorsHeld; ++i) {
      const int at = (i * kBlockThreads + thread) * lanes;
      if (at >= length) break;
      unsigned channel = (first_channel + (done + at) / span) % channels;
      unsigned place = (done + at) % span;
      Vector<T> terms;
      if (place + lanes <= span) {
        const T term = biases[channel];
        CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) terms.items[k] = term;
      } else if (span == 1 && channels % lanes == 0) {
        terms = vector_at(biases + channel);
      } else {
        CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
          terms.items[k] = biases[channel];
          if (++place < span) continue;
          place = 0;
          channel = channel + 1 < channels ? channel + 1 : 0;
        }
      }
      const Vector<T> sums = plus(held[i], terms);
      if (at + lanes <= length) {
        put_run(start + at, sums);
        continue;
      }
      CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
        if (at + k < length) start[at + k] = sums.items[k];
      }
    }
  }
};

constexpr int kMostTotals = 16;

// The last two phases of a block that has left a Number for each thread in shared memory. They
// belong to `totals` sums in turn, a power of two. True in the threads that then have one.
CONVSCOPE_INLINE bool total_of_block(bool last, int thread, int totals, Number* shared,
                                     Number& total) {
  static_assert(kMostTotals * kMostTotals == kBlockThreads);
  if (thread >= (last ? totals : kMostTotals)) return false;
  total = 0;
  CONVSCOPE_UNROLLED for (int i = 0; i < kMostTotals; ++i) {
    if (!last || i * totals < kMostTotals)
      total += shared[i * (last ? totals : kMostTotals) + thread];
  }
  shared[thread] = total;
  return last;
}

constexpr int kVectorsInFlight = 4;

// A block sums every `parts`th share of one channel's vectors.
struct SumPlanes {
  static constexpr int kPhases = 3;
  static constexpr const char* kName = "convscope_sum_bias_planes";

  const void* data;
  void* partial;
  Offset outer, plane;
  Offset vectors;  // that a plane can touch
  unsigned channels, parts;

  template <class T>
  CONVSCOPE_INLINE Number sum_of(unsigned channel, unsigned first) const {
    constexpr int lanes = kLanes<T>;
    const unsigned stride = parts * kBlockThreads, around = least<Offset>(vectors, ~0u);
    const unsigned samples_on = stride / around, vectors_on = stride % around;
    Offset sample = first / around, vector = first % around;
    Number sum = 0;
    CONVSCOPE_ROLLED while (sample < outer) {
      Vector<T> held[kVectorsInFlight];
      int from[kVectorsInFlight], to[kVectorsInFlight];
      CONVSCOPE_UNROLLED for (int i = 0; i < kVectorsInFlight; ++i) {
        const T* const start = static_cast<const T*>(data) + (sample * channels + channel) * plane;
        const Offset at = vector * lanes - lead_of(start);
        from[i] = vector ? 0 : lead_of(start);
        to[i] = sample < outer ? least<Offset>(plane - at, lanes) : 0;
        if (to[i] > 0) held[i] = vector_at(start + at);
        vector += vectors_on;
        sample += samples_on + (vector >= vectors);
        if (vector >= vectors) vector -= vectors;
      }
      Number some = 0;
      CONVSCOPE_UNROLLED for (int i = 0; i < kVectorsInFlight; ++i) {
        if (to[i] - from[i] == lanes) {
          CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) some += Number(held[i].items[k]);
          continue;
        }
        CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
          if (k >= from[i] && k < to[i]) some += Number(held[i].items[k]);
        }
      }
      sum += some;
    }
    return sum;
  }

  template <class T>
  CONVSCOPE_INLINE void step(int phase, unsigned block, int thread, void* shared) const {
    Number* const sums = static_cast<Number*>(shared);
    if (phase == 0) {
      sums[thread] = sum_of<T>(block % channels, block / channels * kBlockThreads + thread);
    } else if (Number total; total_of_block(phase == 2, thread, 1, sums, total)) {
      static_cast<Number*>(partial)[block] = total;
    }
  }
};

// The tensor starts on a vector. It is cut into rows that are whole vectors and whole pixels, or
// whole samples, so that a thread that keeps to one column of vectors keeps to its channels.
struct SumColumns {
  static constexpr int kPhases = 2;
  static constexpr const char* kName = "convscope_sum_bias_columns";

  const void* data;
  void* partial;
  Offset count;
  unsigned row_vectors, block_vectors;  // in a row, and in a block's part of it
  unsigned blocks_in_row, parts;

  template <class T>
  CONVSCOPE_INLINE void step(int phase, unsigned block, int thread, void* shared) const {
    constexpr int lanes = kLanes<T>;
    Number* const staged = static_cast<Number*>(shared);
    const unsigned part = block / blocks_in_row, first = block % blocks_in_row * block_vectors;
    const unsigned rows = kBlockThreads / block_vectors;
    const Offset pitch = Offset(row_vectors) * lanes;
    if (phase == 1) {
      const Offset column = Offset(first) * lanes + thread;
      if (unsigned(thread) >= block_vectors * lanes || column >= pitch) return;
      Number total = 0;
      for (unsigned row = 0; row < rows; ++row)
        total += staged[row * block_vectors * lanes + thread];
      static_cast<Number*>(partial)[part * pitch + column] = total;
      return;
    }
    const unsigned row = thread / block_vectors, column = first + thread % block_vectors;
    if (row >= rows || column >= row_vectors) return;
    const Offset stride = Offset(parts) * rows * pitch;
    const T* const values = static_cast<const T*>(data);
    const Offset top = (Offset(part) * rows + row) * pitch + Offset(column) * lanes;
    // The last vector may be cut short. The cache is likeliest to hold the tensor's end.
    Offset at = top + (count - lanes - top + stride) / stride * stride;
    Number sums[lanes];
    CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) {
      sums[k] = at + k < count ? Number(values[at + k]) : 0;
    }
    CONVSCOPE_ROLLED while (at > top) {
      Vector<T> held[kVectorsInFlight];
      CONVSCOPE_UNROLLED for (int i = 0; i < kVectorsInFlight; ++i) {
        at -= stride;
        held[i] = at >= top ? vector_at(values + at) : Vector<T>{};
      }
      CONVSCOPE_UNROLLED for (int i = 0; i < kVectorsInFlight; ++i) {
        CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) sums[k] += Number(held[i].items[k]);
      }
    }
    CONVSCOPE_UNROLLED for (int k = 0; k < lanes; ++k) staged[thread * lanes + k] = sums[k];
  }
};

// A block shares its threads among a few adjacent channels. Its time is that of a load, so each
// thread has all of its own in flight at once where it can.
struct FinishSums {
  static constexpr int kPhases = 3, kTermsInFlight = 8;
  static constexpr const char* kName = "convscope_sum_bias_parts";

  const void* partial;
  void* result;
  unsigned channels, terms;
  Divisor run;             // of one channel's terms that lie side by side
  int log_block_channels;  // to base 2

  template <class T>
  CONVSCOPE_INLINE void step(int phase, unsigned block, int thread, void* shared) const {
    Number* const sums = static_cast<Number*>(shared);
    const int totals = 1 << log_block_channels, team = kBlockThreads >> log_block_channels;
    const unsigned channel = block * totals + (thread & (totals - 1));
    Number total = 0;
    if (phase > 0) {
      if (total_of_block(phase == 2, thread, totals, sums, total) && channel < channels) {
        static_cast<T*>(result)[channel] = T(total);
      }
      return;
    }
    const Number* const own = static_cast<const Number*>(partial) + Offset(channel) * run.value;
    const Offset pitch = Offset(channels) * run.value;
    unsigned term = channel < channels ? thread >> log_block_channels : terms;
    CONVSCOPE_ROLLED while (term < terms) {
      Number held[kTermsInFlight];
      CONVSCOPE_UNROLLED for (int i = 0; i < kTermsInFlight; ++i, term += team) {
        unsigned row = term;
        const int place = take(row, run);
        held[i] = term < terms ? own[row * pitch + place] : 0;
      }
      CONVSCOPE_UNROLLED for (int i = 0; i < kTermsInFlight; ++i) total += held[i];
    }
    sums[thread] = total;
  }
};

// Each is compiled alone: see sources.h.
#ifdef convscope_add_bias
CONVSCOPE_PHASED_KERNEL(convscope_add_bias, AddBias, 6)
#endif
#ifdef convscope_sum_bias_planes
CONVSCOPE_PHASED_KERNEL(convscope_sum_bias_planes, SumPlanes, 5)
#endif
#ifdef convscope_sum_bias_columns
CONVSCOPE_PHASED_KERNEL(convscope_sum_bias_columns, SumColumns, 4)
#endif
#ifdef convscope_sum_bias_parts
CONVSCOPE_PHASED_KERNEL(convscope_sum_bias_parts, FinishSums, 4)
#endif

}  // namespace convscope::elements
