// The tensors' made-up values, and what the convolution should make of them, in double on the host.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "problem.h"

using Index = std::array<int64_t, 5>;  // N, C, and three spatial axes, of which the last may be 1

enum Role { kX, kW, kY };
constexpr Role kResult = kOperation == Operation::Forward        ? kY
                         : kOperation == Operation::BackwardData ? kX
                                                                 : kW;
constexpr Index kShapes[] = {kShapeX, kShapeW, kShapeY};
constexpr int kItemBytes = kType == CUDNN_DATA_DOUBLE ? 8 : kType == CUDNN_DATA_FLOAT ? 4 : 2;

inline int64_t elements(Role role) {
  const Index& s = kShapes[role];
  return s[0] * s[1] * s[2] * s[3] * s[4];
}

inline Index strides(Role role) {
  constexpr int kInnermostFirst[2][5] = {{4, 3, 2, 1, 0}, {1, 4, 3, 2, 0}};
  Index result;
  int64_t step = 1;
  for (const int axis : kInnermostFirst[kChannelsLast]) {
    result[axis] = step;
    step *= kShapes[role][axis];
  }
  return result;
}

inline uint64_t scramble(uint64_t bits) {
  for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0x9E3779B97F4A7C15 + 1;
  return bits >> 16;
}

enum class Data {
  Noise,     // centred on zero
  Positive,  // as after a ReLU, so that a sum kept in too few bits stalls
  Infinite,  // one operand is -Inf, and so is every result that it reaches
};

// Of an operand, by its offset in memory. Every type holds these exactly. They are scaled so that
// float16 can hold the longest sum.
inline double value(Data data, Role role, int64_t offset) {
  static const double scale = [] {
    const Role axis_0 = kResult == kW ? kY : kW;
    const double terms = double(elements(axis_0)) / kShapes[axis_0][kResult == kY ? 0 : 1];
    return std::ldexp(1.0, -std::clamp(std::ilogb(terms) / 2 - 6, 0, 10) - 7);
  }();
  if (data == Data::Infinite && role == (kResult == kX ? kY : kX)) return -INFINITY;
  const int64_t draw = scramble(3 * offset + role) % 256;
  return scale * (data == Data::Noise ? draw - 127.5 : draw / 2 + 1);
}

// The result's element at this offset. Padding adds no term.
inline double expected(Data data, int64_t offset) {
  static const Index steps[] = {strides(kX), strides(kW), strides(kY)};
  const auto read = [&](Role role, const Index& at) {
    int64_t place = 0;
    for (int axis = 0; axis < 5; ++axis) place += at[axis] * steps[role][axis];
    return value(data, role, place);
  };
  Index own;
  for (int axis = 0; axis < 5; ++axis) {
    own[axis] = offset / steps[kResult][axis] % kShapes[kResult][axis];
  }
  const int64_t inputs = kShapeW[1], outputs = kShapeW[0] / (kShapeX[1] / inputs);  // in a group
  // A gradient of w sums over samples and y's positions; the others over channels and taps.
  const Index& walked = kResult == kW ? kShapeY : kShapeW;
  const int64_t outer = kResult == kW ? kShapeY[0] : kResult == kY ? inputs : outputs;
  double sum = 0;
  for (int64_t i = 0; i < outer; ++i) {
    for (int64_t j = 0; j < walked[2] * walked[3] * walked[4]; ++j) {
      const Index step = {0, 0, j / walked[4] / walked[3], j / walked[4] % walked[3],
                          j % walked[4]};
      Index x = own, w = kResult == kW ? own : step, y = kResult == kW ? step : own;
      x[0] = y[0] = kResult == kW ? i : own[0];
      if (kResult == kX) {
        w[0] = y[1] = own[1] / inputs * outputs + i;
        w[1] = own[1] % inputs;
      } else {
        w[0] = y[1] = own[kResult == kY];
        w[1] = kResult == kY ? i : own[1];
        x[1] = w[0] / outputs * inputs + w[1];
      }
      bool inside = true;
      for (int axis = 2; axis < 5; ++axis) {
        const int64_t shift = w[axis] * kDilation[axis - 2] - kPadding[axis - 2];
        if (kResult == kX) y[axis] = (own[axis] - shift) / kStride[axis - 2];
        x[axis] = y[axis] * kStride[axis - 2] + shift;
        inside &= 0 <= x[axis] && x[axis] < kShapeX[axis] && 0 <= y[axis] &&
                  y[axis] < kShapeY[axis] && (kResult != kX || x[axis] == own[axis]);
      }
      if (!inside) continue;
      sum += (kResult == kX ? 1 : read(kX, x)) * (kResult == kW ? 1 : read(kW, w)) *
             (kResult == kY ? 1 : read(kY, y));
    }
  }
  return sum;
}

// The first, the last and a scatter: as many as the host can work out in a second or so.
inline std::vector<int64_t> sample_offsets() {
  const double products = double(elements(kY)) * elements(kW) / kShapeW[0];
  const int64_t count = elements(kResult);
  const int64_t wanted = std::clamp(2e7 * count / products, 8.0, 4096.0);
  std::vector<int64_t> offsets = {count - 1};
  for (int64_t i = 0; i < std::min(wanted, count) - 1; ++i) {
    offsets.push_back(count <= wanted || i == 0 ? i : scramble(i) % count);
  }
  return offsets;
}

// Only for what `value` gives, so nothing is rounded.
inline void encode(double number, void* item) {
  const float single = number;
  uint32_t bits;
  std::memcpy(&bits, &single, 4);
  uint16_t half = bits >> 16;
  if (kType == CUDNN_DATA_HALF) {
    const int exponent = std::isinf(number) ? 16 : std::max(std::ilogb(number), -14);
    const double digits = std::isinf(number) ? 1024 : std::ldexp(std::abs(number), 10 - exponent);
    half = (half & 0x8000) + (exponent + 14) * 1024 + int(digits);
  }
  const void* forms[] = {&half, &single, &number};
  std::memcpy(item, forms[kItemBytes / 4], kItemBytes);
}

inline double decode(const void* item) {
  uint16_t half = 0;
  float single = 0;
  double number = 0;
  void* forms[] = {&half, &single, &number};
  std::memcpy(forms[kItemBytes / 4], item, kItemBytes);
  if (kType == CUDNN_DATA_HALF) {
    const int exponent = half >> 10 & 31, digits = half & 1023;
    number = exponent == 31
                 ? (digits ? NAN : INFINITY)
                 : std::ldexp(digits + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
    return half & 0x8000 ? -number : number;
  }
  const uint32_t bits = uint32_t{half} << 16;
  if (kType == CUDNN_DATA_BFLOAT16) std::memcpy(&single, &bits, 4);
  return kType == CUDNN_DATA_DOUBLE ? number : single;
}
