// The standalone profiling program: one problem, cuDNN and the CUDA runtime, and nothing else.
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "check/test_data.h"
#include "cudnn/catalog.h"
#include "cudnn/policy.h"
#include "gpu/launcher.h"
#include "gpu/nvtx.h"
#include "gpu/timer.h"

// From cuda_profiler_api.h, which NVIDIA's runtime wheel leaves out.
extern "C" cudaError_t cudaProfilerStart();
extern "C" cudaError_t cudaProfilerStop();

namespace convscope {
namespace {

constexpr const char* kUsage = R"(usage: convscope-bench --input N,C,H,W --weight K,C,R,S [options]

Problem: --stride, --padding, --dilation, --output-padding, --groups, --alignment (numbers);
  --transposed, --deterministic, --allow-tf32 (true or false); --dtype, --layout, --pass.
  --algorithm ID   an engine, legacy name or family, or `all`; by default the heuristic's choice
  --iterations N   launches between cudaProfilerStart and cudaProfilerStop (1)
  --device N       the GPU (0)
  --cold           evict L2 before each timed launch
  --no-timing      only check and launch: for tools that slow the GPU down
  --json           print JSON
)";

struct Settings {
  std::map<std::string, std::string> problem;
  std::string algorithm;
  int iterations = 1, device = 0;
  bool cold = false, timing = true, json = false, help = false;
};

int parse_count(const std::string& flag, const std::string& text) {
  if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != text.npos) {
    throw std::invalid_argument(flag + " must be a whole number, not '" + text + "'");
  }
  return std::stoi(text);
}

Settings parse_settings(const std::vector<std::string>& arguments) {
  Settings settings;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& flag = arguments[i];
    const auto value = [&] {
      if (++i == arguments.size()) throw std::invalid_argument(flag + " needs a value");
      return arguments[i];
    };
    if (flag == "--help" || flag == "-h") {
      settings.help = true;
    } else if (flag == "--json") {
      settings.json = true;
    } else if (flag == "--cold") {
      settings.cold = true;
    } else if (flag == "--no-timing") {
      settings.timing = false;
    } else if (flag == "--algorithm") {
      settings.algorithm = value();
    } else if (flag == "--iterations") {
      settings.iterations = parse_count(flag, value());
    } else if (flag == "--device") {
      settings.device = parse_count(flag, value());
    } else if (flag.starts_with("--")) {
      std::string field = flag.substr(2);
      std::replace(field.begin(), field.end(), '-', '_');
      settings.problem[field] = value();
    } else {
      throw std::invalid_argument("unexpected argument '" + flag + "'");
    }
  }
  return settings;
}

std::shared_ptr<void> allocate_on_gpu(size_t bytes) {
  void* block = nullptr;
  if (cudaMalloc(&block, bytes) != cudaSuccess) {
    cudaGetLastError();
    throw Refused("out of memory for " + std::to_string(bytes >> 20) + " MiB",
                  Refused::Cause::OutOfMemory);
  }
  return {block, cudaFree};
}

struct Measurement {
  std::string id, status = "ok", reason;
  std::optional<int64_t> workspace_bytes;
  std::optional<double> error;
  Notes notes = 0;
  std::optional<Timing> timing;

  Json to_json() const {
    return Json::object({{"id", id},
                         {"status", status},
                         {"reason", Json::or_null(reason)},
                         {"workspace", workspace_bytes},
                         {"error", error},
                         {"notes", note_names(notes)},
                         {"timing", timing ? timing->to_json() : Json()}});
  }

  void print() const {
    std::printf("%-46s", id.c_str());
    if (timing) {
      std::printf(" %10.2f %9.2f %8.1f", timing->median_us(), timing->spread_us(), timing->host_us);
    } else {
      std::printf(" %10s %9s %8s", "-", "-", "-");
    }
    std::printf(" %12lld  %s\n", static_cast<long long>(workspace_bytes.value_or(0)),
                status.c_str());
    if (!reason.empty()) std::printf("    %s\n", reason.c_str());
    if (notes & kLosesNonFinite) std::puts("    it turns some NaN or Inf into finite numbers");
    std::fflush(stdout);
  }
};

class Session {
 public:
  Session(const Problem& problem, const Settings& settings, cudnnHandle_t handle,
          const Place& place)
      : settings_(settings),
        handle_(handle),
        catalog_(problem, {handle, nullptr}, current_architecture()),
        test_data_(problem, place),
        timer_(place) {}

  std::vector<Selector> selectors() {
    for (const std::string& doubt : catalog_.policy().doubts()) {
      std::fprintf(stderr, "convscope-bench: %s\n", doubt.c_str());
    }
    if (settings_.algorithm != "all") return {Selector::parse(settings_.algorithm)};
    std::vector<Selector> ids;
    for (const Candidate& c : catalog_.candidates(true)) {
      if (c.refusal.empty() && catalog_.policy().exclusion(c.id, c.notes).empty()) {
        ids.push_back(Selector::parse(c.id.text(), true));
      }
    }
    return ids;
  }

  Measurement measure(const Selector& selector) {
    Measurement result;
    result.id = selector.text;
    try {
      const auto runner = catalog_.build(selector);
      result.id = runner->id.text();
      result.workspace_bytes = runner->workspace_bytes;
      const TestResult verdict = test_data_.check(test_data_.guarded(*runner, handle_));
      result.notes = runner->notes | verdict.notes;
      result.error = verdict.error;
      result.reason = verdict.fault;
      if (!verdict.fault.empty()) result.status = "wrong";

      void* const workspace = test_data_.workspace(runner->workspace_bytes);
      const auto launch = [&] { runner->run(handle_, test_data_.data(), workspace); };
      if (settings_.timing) result.timing = timer_.time(launch, {.cold = settings_.cold});
      launch_for_profiler(result.id, launch);
    } catch (const Refused& refusal) {
      result.status = "refused";
      result.reason = refusal.what();
    }
    return result;
  }

 private:
  // A profiler that starts with the program paused sees these launches and no others.
  void launch_for_profiler(const std::string& id, const Timer::Launch& launch) {
    test_data_.place().synchronize();
    cudaProfilerStart();
    for (int i = 0; i < settings_.iterations; ++i) {
      const NvtxRange range(id);
      launch();
    }
    test_data_.place().synchronize();
    cudaProfilerStop();
  }

  const Settings& settings_;
  cudnnHandle_t handle_;
  Catalog catalog_;
  TestData test_data_;
  Timer timer_;
};

int profile(const Problem& problem, const Settings& settings) {
  check(cudaSetDevice(settings.device), "no usable GPU");
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, settings.device), "reading the GPU's properties");
  cudaStream_t stream = nullptr;
  cudnnHandle_t handle = nullptr;
  check(cudaStreamCreate(&stream), "creating a stream");
  const std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> own_stream(stream,
                                                                               cudaStreamDestroy);
  check(cudnnCreate(&handle), "starting cuDNN");
  const std::unique_ptr<cudnnContext, cudnnStatus_t (*)(cudnnHandle_t)> own_handle(handle,
                                                                                   cudnnDestroy);
  check(cudnnSetStream(handle, stream), "setting the stream");

  if (!settings.json) {
    std::printf("%s\nmeasured on %s, cuDNN %zu, %s L2\n%-46s %10s %9s %8s %12s\n",
                problem.describe().c_str(), properties.name, cudnnGetVersion(),
                settings.cold ? "cold" : "warm", "algorithm", "median us", "spread us", "host us",
                "workspace B");
  }
  Session session(problem, settings, handle, {true, stream, allocate_on_gpu});
  std::vector<Json> results;
  bool any_right = false;
  for (const Selector& selector : session.selectors()) {
    const Measurement result = session.measure(selector);
    any_right |= result.status == "ok";
    results.push_back(result.to_json());
    if (!settings.json) result.print();
  }
  if (settings.json) {
    const Json environment =
        Json::object({{"gpu", &properties.name[0]}, {"cudnn", cudnnGetVersion()}});
    std::puts(
        Json::object(
            {{"environment", environment}, {"problem", problem.to_json()}, {"candidates", results}})
            .text()
            .c_str());
  }
  return any_right ? 0 : 1;
}

}  // namespace
}  // namespace convscope

int main(int argc, char** argv) {
  using namespace convscope;
  try {
    const Settings settings = parse_settings({argv + 1, argv + argc});
    if (settings.help) return std::fputs(kUsage, stdout) < 0;
    const Problem problem = Problem::parse(settings.problem);
    if (problem.has_bias())
      throw std::invalid_argument("only cuDNN's own part runs here, so no bias");
    return profile(problem, settings);
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "convscope-bench: %s (see --help)\n", error.what());
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "convscope-bench: %s\n", error.what());
    return 1;
  }
}
