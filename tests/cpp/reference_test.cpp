// The real check, fed results that are really wrong. The convolution here shares no code with it.
#include "check/reference.h"

#include <cmath>
#include <cstdlib>

#include "check/test_data.h"
#include "core/errors.h"
#include "expect.h"

using namespace convscope;
using Kind = TestResult::Kind;
using Values = std::vector<double>;

namespace {

// Far more elements than the check samples.
constexpr int kBatch = 4, kChannels = 3, kSide = 62, kTaps = 3, kOut = kSide - kTaps + 1;

Problem test_problem(const char* dtype) {
  return Problem::parse({{"input", "4,3,62,62"}, {"weight", "3,3,3,3"}, {"dtype", dtype}});
}

Place test_place() {
  return {on_gpu, nullptr, [](size_t bytes) -> std::shared_ptr<void> {
            if (!on_gpu) return {std::aligned_alloc(64, bytes / 64 * 64 + 64), std::free};
            void* block = nullptr;
            check(cudaMalloc(&block, bytes), "allocating");
            return {block, cudaFree};
          }};
}

Values fetch(const Problem& p, Role role, const void* data) {
  Values bytes(p.elements(role)), values(bytes.size());
  test_place().read(bytes.data(), data, bytes.size() * size_of(p.dtype));
  const kernels::Array array{bytes.data(), p.elements(role), static_cast<int>(p.dtype)};
  for (size_t i = 0; i < values.size(); ++i) values[i] = kernels::load(array, i);
  return values;
}

void deliver(const Problem& p, const Values& values, void* data) {
  Values bytes(values.size());
  const kernels::Array array{bytes.data(), 0, static_cast<int>(p.dtype)};
  for (size_t i = 0; i < values.size(); ++i) kernels::store(array, i, values[i]);
  test_place().write(data, bytes.data(), values.size() * size_of(p.dtype));
}

Values convolve(const Values& x, const Values& w) {
  Values y(kBatch * kChannels * kOut * kOut);
  for (size_t i = 0; i < y.size(); ++i) {
    const int column = i % kOut, row = i / kOut % kOut, plane = i / kOut / kOut;
    const int k = plane % kChannels, n = plane / kChannels;
    for (int tap = 0; tap < kChannels * kTaps * kTaps; ++tap) {
      const int s = tap % kTaps, r = tap / kTaps % kTaps, c = tap / kTaps / kTaps;
      y[i] += x[((n * kChannels + c) * kSide + row + r) * kSide + column + s] *
              w[k * kChannels * kTaps * kTaps + tap];
    }
  }
  return y;
}

struct Spoilt final : Runner {
  void run(cudnnHandle_t, const Pointers& data, void* workspace) const override {
    const Values x = fetch(problem, kInput, data[kInput]);
    Values y = convolve(x, fetch(problem, kWeight, data[kWeight]));
    spoil(y, x, static_cast<char*>(workspace));
    deliver(problem, y, data[kOutput]);
  }

  Problem problem;
  std::function<void(Values& y, const Values& x, char* workspace)> spoil;
};

template <class Spoil>
TestResult checked(Spoil spoil, const char* dtype = "float32") {
  Spoilt runner;
  runner.problem = test_problem(dtype);
  runner.spoil = spoil;
  runner.workspace_bytes = 100;
  TestData test_data(runner.problem, test_place());
  return test_data.check(test_data.guarded(runner, nullptr));
}

// The judgment alone, on tensors of this size, for a result that is `factor` times the truth.
TestResult judged(const char* dtype, double size, double factor, bool cancels = false) {
  const Problem p = test_problem(dtype);
  Pointers data;
  std::vector<std::shared_ptr<void>> blocks;
  for (Role role : kRoles) {
    data[role] = blocks.emplace_back(test_place().allocate(8 * p.elements(role))).get();
    Values values(p.elements(role));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = size * (!cancels ? std::sin(i * i) : role == kInput ? 1 : i % 3 - 1.0);
    }
    deliver(p, values, data[role]);
  }
  Values y = convolve(fetch(p, kInput, data[kInput]), fetch(p, kWeight, data[kWeight]));
  for (double& value : y) value = factor * value + (cancels ? 1e-6 * size * size : 0);
  deliver(p, y, data[kOutput]);
  return Reference(p, data, Layout::packed(p), test_place()).judge(data[kOutput]);
}

}  // namespace

TEST(a_right_result_passes_in_every_type) {
  for (const char* dtype : {"float16", "bfloat16", "float32", "float64"}) {
    const TestResult verdict = checked([](auto...) {}, dtype);
    EXPECT(verdict.kind == Kind::Right && !verdict.notes, dtype + verdict.fault);
  }
}

TEST(wrong_numbers_are_caught) {
  const TestResult scaled = checked([](Values& y, auto...) {
    for (double& value : y) value *= 1.05;
  });
  EXPECT(scaled.kind == Kind::Inaccurate && std::abs(scaled.error - 0.05) < 0.005);
  const auto last_corner = [](Values& y, auto...) {
    for (int plane = 1; plane <= kBatch * kChannels; ++plane) y[plane * kOut * kOut - 1] *= -1;
  };
  const TestResult corner = checked(last_corner, "bfloat16");
  EXPECT(corner.kind == Kind::Inaccurate, corner.fault);
}

TEST(an_error_that_only_a_mean_brings_out_is_caught) {
  const TestResult verdict = checked([](Values& y, const Values& x, char*) {
    double mean = 0;
    for (double value : x) mean += value / x.size();
    for (double& value : y) value -= std::abs(mean) > 0.05 ? mean : 0;
  });
  EXPECT(verdict.kind == Kind::Inaccurate && verdict.fault.ends_with("with a mean"));
}

TEST(one_nan_or_unwritten_element_is_caught_wherever_it_lies) {
  for (const size_t at : {777, 20011, 43001}) {
    EXPECT(checked([&](Values& y, auto...) { y[at] = INFINITY; }).kind == Kind::MadeNonFinite);
  }
  EXPECT(checked([](Values& y, auto...) { y.pop_back(); }).kind == Kind::MadeNonFinite);
}

TEST(the_guard_bytes_catch_a_write_outside) {
  const TestResult past_result = checked([](Values& y, auto...) { y.push_back(0); });
  EXPECT(past_result.kind == Kind::Trespassed && past_result.fault.ends_with("result"));
  for (const int at : {-1, 100}) {
    const TestResult verdict = checked(
        [&](Values&, const Values&, char* scratch) { test_place().set(scratch + at, 0, 1); });
    EXPECT(verdict.kind == Kind::Trespassed && verdict.fault.ends_with("workspace"));
  }
}

TEST(losing_any_kind_of_non_finite_value_is_noted) {
  for (const double lost : {-INFINITY, INFINITY, NAN}) {
    const auto lose = [&](Values& y, auto...) {
      for (double& value : y) {
        if (value == lost || (std::isnan(value) && std::isnan(lost))) value = 0;
      }
    };
    const TestResult verdict = checked(lose, "float16");
    EXPECT(verdict.kind == Kind::Right && verdict.notes == kLosesNonFinite, std::to_string(lost));
  }
}

TEST(the_judgment_is_relative_at_any_size) {
  for (const auto& [dtype, size] : std::vector<std::pair<const char*, double>>{
           {"float16", 3e-3}, {"float32", 1e-15}, {"float32", 1e15}, {"float64", 1e-120}}) {
    EXPECT(judged(dtype, size, 1).kind == Kind::Right, dtype);
    EXPECT(judged(dtype, size, 1.5).kind == Kind::Inaccurate, dtype);
    EXPECT(judged(dtype, size, 0).kind == Kind::Inaccurate, dtype);
  }
}

TEST(cancellation_and_true_overflow_raise_no_alarm) {
  EXPECT(judged("float32", 1, 1, true).kind == Kind::Right);
  EXPECT(judged("float16", 300, 1).kind == Kind::Right);
  EXPECT(judged("float16", 300, 1e-3).kind == Kind::LostNonFinite);
}
