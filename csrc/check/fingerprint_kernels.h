// Fingerprints of whole tensors, read in the order in which they lie in memory. For the host and
// for the GPU, where this follows live_check_kernels.h. It does the scan's work on the way, and so
// runs in its place.
//
// A tensor is a row-major list of units: its elements, or the halves of a float64. Its fingerprint
// is the sum, modulo 2^64, of (unit ^ mask)^2, where the 32-bit mask is scrambled from the unit's
// place in that list. A sum of integers is the same in any order, and so in any layout and on any
// device. No two numbers have the same square, so a change in one unit always shows. Changes in
// several cancel about once in 2^32 times. A unit costs five instructions, which memory hides.
//
// Saved recordings hold these sums, so the formula must never change.
#pragma once

#ifndef __CUDACC_RTC__
#include "check/live_check_kernels.h"
#endif

namespace convscope::kernels {

// A unit's key is kFirstKey + its place * kKeyStep.
enum : unsigned { kFirstKey = 0x7F4A7C15u, kKeyStep = 0x9E3779B1u };
constexpr int kMostWalkAxes = 6, kReadsAtOnce = 4, kRoundsOfReads = 4;
constexpr unsigned kReadsInBlock = kLiveCheckThreads * kReadsAtOnce * kRoundsOfReads;

// What one more lap of the axes inside this one adds, beyond what their own steps have added. So a
// read's address and key follow from quotients alone, and need no remainders.
struct WalkAxis {
  Index bytes;
  unsigned key;
  unsigned reciprocal, shift;  // divide a number below 2^31 by the size of the axis before it
};

// The reads that cover one tensor. Each takes a whole chunk, or else one unit.
struct Walk {
  const char* data;
  WalkAxis axes[kMostWalkAxes];  // innermost first
  int rank, in_chunks;
  int scans;  // for NaN and Inf too
  unsigned reads;
  unsigned key_step_in_chunk;
};

struct Fingerprinting {
  Walk walks[kTensors];
  Index end[kTensors];  // the block after each tensor's last
  Index first_block;    // which the launch begins with, and comes round to
  int dtype;
  Bits ticket;
  Marks* marks;
};

CONVSCOPE_SHARED Bits print_of_unit(unsigned unit, unsigned key) {
  const unsigned masked = unit ^ key ^ key * key;
  return Bits(masked) * masked;
}

// All the reads are made before any is used, so that they wait for memory together.
template <class Unit, bool kInChunks, int kReads>
CONVSCOPE_SHARED Bits print_of_reads(const Walk& walk, int dtype, unsigned first, bool& alarm) {
  unsigned laps[kReads], keys[kReads];
  const char* places[kReads];
  for (int i = 0; i < kReads; ++i) {
    laps[i] = first + i * kLiveCheckThreads;
    keys[i] = kFirstKey + laps[i] * walk.axes[0].key;
    places[i] = walk.data + laps[i] * walk.axes[0].bytes;
  }
  CONVSCOPE_ROLLED
  for (int d = 1; d < walk.rank; ++d) {
    const WalkAxis axis = walk.axes[d];
    for (int i = 0; i < kReads; ++i) {
      laps[i] = unsigned(Bits(laps[i]) * axis.reciprocal >> 32) >> axis.shift;
      keys[i] += laps[i] * axis.key;
    }
    if (!axis.bytes) continue;  // as for any tensor with no gaps
    for (int i = 0; i < kReads; ++i) places[i] += laps[i] * axis.bytes;
  }
  Chunk held[kReads] = {};
  for (int i = 0; i < kReads; ++i) {
    if (kInChunks) {
      held[i] = *reinterpret_cast<const Chunk*>(places[i]);
    } else {
      // The word in which any type may have its exponent. A false alarm costs only a survey.
      held[i].word[1] = *reinterpret_cast<const Unit*>(places[i]);
    }
  }

  constexpr int kInWord = 4 / sizeof(Unit);
  Bits sum = 0;
  for (int i = 0; i < kReads; ++i) {
    if (!kInChunks) sum += print_of_unit(held[i].word[1], keys[i]);
    for (int j = 0; kInChunks && j < 4 * kInWord; ++j) {
      const Unit unit = held[i].word[j / kInWord] >> j % kInWord * 16;
      sum += print_of_unit(unit, keys[i] + j * walk.key_step_in_chunk);
    }
  }
  if (walk.scans) {
    // So the compiler knows that a narrow type is not float64, and drops the tests for that.
    const int type = kInWord == 1 ? dtype : dtype == kFloat16 ? kFloat16 : kBFloat16;
    for (int i = 0; i < kReads; ++i) alarm |= holds_non_finite(held[i], type);
  }
  return sum;
}

template <class Unit, bool kInChunks>
CONVSCOPE_SHARED Bits print_of_block(const Walk& walk, int dtype, unsigned first, bool& alarm) {
  constexpr unsigned kRound = kReadsAtOnce * kLiveCheckThreads;
  const unsigned end = first + kReadsInBlock < walk.reads ? first + kReadsInBlock : walk.reads;
  Bits sum = 0;
  CONVSCOPE_ROLLED
  for (; first + kRound - kLiveCheckThreads < end; first += kRound) {
    sum += print_of_reads<Unit, kInChunks, kReadsAtOnce>(walk, dtype, first, alarm);
  }
  CONVSCOPE_ROLLED
  for (; first < end; first += kLiveCheckThreads) {
    sum += print_of_reads<Unit, kInChunks, 1>(walk, dtype, first, alarm);
  }
  return sum;
}

CONVSCOPE_SHARED int tensor_of_block(const Fingerprinting& f, Index block) {
  int which = 0;
  while (block >= f.end[which]) ++which;
  return which;
}

// One thread's part of the sum. Like the scan, blocks go from a tensor's end to its start.
CONVSCOPE_SHARED Bits print_of_share(const Fingerprinting& f, int which, Index block, int thread) {
  const Walk& walk = f.walks[which];
  const bool narrow = bytes_of(f.dtype) == 2;
  const unsigned first = unsigned(f.end[which] - 1 - block) * kReadsInBlock + thread;
  bool alarm = false;
  Bits sum;
  if (walk.in_chunks) {
    sum = narrow ? print_of_block<unsigned short, true>(walk, f.dtype, first, alarm)
                 : print_of_block<unsigned, true>(walk, f.dtype, first, alarm);
  } else {
    sum = narrow ? print_of_block<unsigned short, false>(walk, f.dtype, first, alarm)
                 : print_of_block<unsigned, false>(walk, f.dtype, first, alarm);
  }
  if (alarm) f.marks->alarm = f.ticket;
  return sum;
}

#ifdef __CUDACC_RTC__

// Left to aim at more blocks than this, the compiler saves registers by putting reads off.
extern "C" __global__ void __launch_bounds__(kLiveCheckThreads, 4)
    convscope_check_fingerprint(CONVSCOPE_IN_PLACE Fingerprinting f) {
  __shared__ Bits of_warps[kLiveCheckThreads / 32];
  const Index block = (unsigned(f.first_block) + blockIdx.x) % gridDim.x;
  const int which = tensor_of_block(f, block);
  Bits sum = print_of_share(f, which, block, threadIdx.x);
  for (int gap = 16; gap; gap /= 2) sum += __shfl_down_sync(~0u, sum, gap);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < kLiveCheckThreads / 32; ++warp) sum += of_warps[warp];
  atomicAdd(&f.marks->fingerprints[which], sum);
}

#endif

}  // namespace convscope::kernels
