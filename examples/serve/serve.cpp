// A small server on libtorch, whose worker threads run convscope's picks:
//
//   convscope run -o run.json build/serve cuda
//   convscope tune run.json -o picks.json
//   build/serve cuda picks.json
#include <ATen/core/Tensor.h>
#include <c10/core/InferenceMode.h>
#include <convscope.h>
// These stand in for <torch/torch.h>, which takes several times as long to compile.
#include <ATen/ops/conv1d.h>
#include <ATen/ops/linspace.h>

#include <cstdio>
#include <thread>
#include <vector>

namespace {

constexpr int kWorkers = 4, kRequests = 5;

at::Tensor made_up(at::IntArrayRef shape, at::Device device) {
  const int64_t count = c10::multiply_integers(shape);
  return at::linspace(0, count, count, at::kDouble).sin().view(shape).to(device, at::kFloat);
}

struct Model {
  explicit Model(at::Device device)
      : first(made_up({16, 8, 7}, device).div(8)), second(made_up({4, 16, 3}, device).div(8)) {}

  at::Tensor answer(const at::Tensor& request) const {
    const c10::InferenceMode inference;
    return at::conv1d(at::conv1d(request, first).relu(), second);
  }

  at::Tensor first, second;
};

}  // namespace

int main(int count, char** arguments) {
  if (count < 2 || count > 3) {
    std::fprintf(stderr, "usage: %s cuda|cpu [picks.json]\n", arguments[0]);
    return 2;
  }
  if (count == 3) {
    // Without picks it is slower, and still right.
    if (const char* failure = convscope_apply(arguments[2], 0)) {
      std::fprintf(stderr, "serving without picks: %s\n", failure);
    }
  }

  const at::Device device(arguments[1]);
  const Model model(device);
  const at::Tensor request = made_up({2, 8, 512}, device);
  std::vector<double> norms(kWorkers);
  std::vector<std::thread> workers;
  for (double& norm : norms) {
    workers.emplace_back([&] {
      for (int i = 0; i < kRequests; ++i) norm = model.answer(request).norm().item().toDouble();
    });
  }
  for (std::thread& worker : workers) worker.join();

  for (double norm : norms) std::printf("norm %.4f\n", norm);
  if (const double share = convscope_share(); share >= 0) std::printf("share %.2f\n", share);
}
