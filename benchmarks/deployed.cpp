// deployed.py's C++ side, which knows nothing of convscope: PROGRAM EXPORT DEVICE BATCH FRAMES
//
// It answers each line of input with a line of figures. "time N" gives the mean of N steps in ms.
// "serve THREADS SECONDS" gives the MiB of the host and the GPU after a fifth of the time and at
// its end, the requests, and those whose bits differ from one thread's.
#include <ATen/ops/randn.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/import.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <thread>

using Seconds = std::chrono::duration<double>;
using Step = std::function<at::Tensor()>;

Step load(const std::string& path, const at::Tensor& input) {
  if (path.ends_with(".pt2")) {
    const auto package = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
    return [=] { return package->run({input}).front(); };
  }
  const auto module = std::make_shared<torch::jit::Module>(torch::jit::load(path));
  return [=] { return module->forward({input}).toTensor(); };
}

void print_memory(at::Device device) {
  long pages = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> pages >> resident;
  const int64_t reserved =
      device.is_cpu()
          ? 0
          : c10::getDeviceAllocator(device.type())->getDeviceStats(0).reserved_bytes[0].current;
  std::cout << ' ' << resident / 256.0 << ' ' << reserved / 1048576.0;
}

void serve(const Step& step, at::Device device, int threads, Seconds duration) {
  const at::Tensor alone = step().cpu();
  std::atomic<int64_t> requests = 0, unlike = 0;
  {
    std::vector<std::jthread> workers;
    for (int i = 0; i < threads; ++i) {
      workers.emplace_back([&](std::stop_token stop) {
        const c10::NoGradGuard inference;
        std::optional<c10::StreamGuard> own;
        if (!device.is_cpu()) {
          own.emplace(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device));
        }
        for (; !stop.stop_requested(); ++requests) unlike += !step().cpu().equal(alone);
      });
    }
    for (const double part : {0.2, 0.8}) {
      std::this_thread::sleep_for(part * duration);
      print_memory(device);
    }
  }
  std::cout << ' ' << requests << ' ' << unlike << std::endl;
}

int main(int, char** arguments) {
  const c10::NoGradGuard inference;
  const at::Device device(arguments[2]);
  const at::Tensor input = at::randn({std::stol(arguments[3]), std::stol(arguments[4]), 80})
                               .to(device, device.is_cpu() ? at::kFloat : at::kHalf);
  const Step step = load(arguments[1], input);
  std::string request;
  for (int count; std::cin >> request >> count;) {
    if (double seconds; request == "serve" && std::cin >> seconds) {
      serve(step, input.device(), count, Seconds(seconds));
      continue;
    }
    const auto start = std::chrono::steady_clock::now();
    for (int i = 1; i < count; ++i) step();
    step().flatten()[0].item();
    std::cout << 1000 * Seconds(std::chrono::steady_clock::now() - start).count() / count
              << std::endl;
  }
}
