// With the real NVRTC, which needs no GPU.
#include "gpu/compiler.h"

#include <elf.h>
#include <sched.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "check/live_check.h"
#include "core/errors.h"
#include "expect.h"
#include "gpu/timer.h"
#include "kernels/common/bias_kernels.h"
#include "kernels/common/sources.h"
#include "kernels/common/transpose_kernels.h"
#include "kernels/direct/direct_plan.h"
#include "kernels/implicit_gemm/implicit_gemm_kernels.h"
#include "kernels/implicit_gemm/source.h"

using namespace convscope;

namespace {

constexpr const char* kTinyKernel = "extern \"C\" __global__ void tiny(int* p) { *p = 7; }";

std::filesystem::path use_new_cache(const char* name) {
  setenv("CONVSCOPE_CACHE", (scratch_folder + '/' + name).c_str(), 1);
  return scratch_folder + '/' + name + "/kernels";
}

// As the image itself says. The flags' layout changed with version 8 of NVIDIA's ABI.
int architecture_of_machine_code(const std::string& image) {
  if (!image.starts_with(ELFMAG)) return 0;
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image.data());
  return (header.e_ident[EI_ABIVERSION] >= 8 ? header.e_flags >> 8 : header.e_flags) & 0xff;
}

// As machine code or as PTX. Its name alone may be there as a constant.
bool has_kernel(const std::string& image, const std::string& name) {
  return image.find(".text." + name) != image.npos || image.find(".entry " + name) != image.npos;
}

std::string refusal_of(const std::string& source, int architecture) {
  try {
    compile_kernels(source, architecture);
    return "";
  } catch (const Refused& refusal) {
    return refusal.what();
  }
}

}  // namespace

TEST(an_unknown_gpu_gets_its_generations_code_or_ptx) {
  const std::vector<int> known = {75, 80, 86, 87, 89, 90, 100, 101, 120};
  for (const auto& [gpu, target] : {std::pair{90, "sm_90"},
                                    {87, "sm_87"},
                                    {88, "sm_80"},
                                    {103, "sm_100"},
                                    {121, "sm_120"},
                                    {130, "compute_120"}}) {
    EXPECT(nvrtc_target(gpu, known) == target, target);
  }
}

TEST(nvrtc_compiles_for_gpus_that_it_does_not_know) {
  use_new_cache("unknown");
  EXPECT(architecture_of_machine_code(compile_kernels(kTinyKernel, 90)) == 90);
  EXPECT(architecture_of_machine_code(compile_kernels(kTinyKernel, 99)) == 90);
  for (const int gpu : {103, 121}) {
    const int made_for = architecture_of_machine_code(compile_kernels(kTinyKernel, gpu));
    EXPECT(made_for == gpu || made_for == gpu / 10 * 10, std::to_string(made_for));
  }
  const std::string ptx = compile_kernels(kTinyKernel, 990);
  EXPECT(ptx.find(".entry tiny") != ptx.npos && ptx.back() == '\0');
  EXPECT(refusal_of(kTinyKernel, 20).find("sm_20") != std::string::npos);
  EXPECT(refusal_of("no_such_type x;", 90).find("no_such_type") != std::string::npos);
}

TEST(a_source_can_ask_for_one_architectures_own_instructions) {
  use_new_cache("specific");
  const std::string source =
      "extern \"C\" __global__ void fence() { asm volatile(\"wgmma.fence.sync.aligned;\"); }";
  EXPECT(architecture_of_machine_code(compile_kernels(kArchitectureSpecific + source, 90)) == 90);
  EXPECT(!refusal_of(source, 90).empty() &&
         !refusal_of(kArchitectureSpecific + source, 80).empty());
}

TEST(our_own_kernels_compile_with_this_nvrtc) {
  use_new_cache("own");
  EXPECT(has_kernel(compile_kernels(timer_source(), 90), "convscope_gate"));
  EXPECT(compile_kernels(reference_source(), 121).find("convscope_reference") != std::string::npos);
  for (const auto& [pass, dtype, gpu] :
       {std::tuple{"forward", "float16", 80}, {"backward_filter", "bfloat16", 990}}) {
    const Problem p = Problem::parse({{"input", "2,8,1,2001"},
                                      {"weight", "8,1,1,3"},
                                      {"groups", "8"},
                                      {"pass", pass},
                                      {"dtype", dtype}});
    for (const bool any_size : {false, true}) {
      const std::string source = direct_source(p, *direct::program_for(p, any_size));
      EXPECT(compile_kernels(source, gpu).find("convscope_direct_") != std::string::npos, pass);
    }
  }
}

TEST(the_direct_routes_sliding_kernels_compile) {
  use_new_cache("sliding");
  for (const auto& [pass, dtype, gpu] :
       {std::tuple{"forward", "float32", 120}, {"backward_filter", "bfloat16", 75}}) {
    const Problem p = Problem::parse({{"input", "2,8,10,10"},
                                      {"weight", "8,1,7,7"},
                                      {"groups", "8"},
                                      {"layout", "channels_last"},
                                      {"pass", pass},
                                      {"dtype", dtype}});
    const auto program = *direct::program_for(p, false);
    EXPECT(program.plan.sliding && refusal_of(direct_source(p, program), gpu).empty(), pass);
  }
}

TEST(the_layout_and_bias_kernels_compile_and_lay_their_arguments_out_as_the_host_does) {
  use_new_cache("layouts");
  using namespace elements;
  std::string sizes;
  for (const auto& [name, size] : {std::pair{"Transpose", sizeof(Transpose)},
                                   {"AddBias", sizeof(AddBias)},
                                   {"SumPlanes", sizeof(SumPlanes)},
                                   {"SumColumns", sizeof(SumColumns)},
                                   {"FinishSums", sizeof(FinishSums)}}) {
    sizes += "static_assert(sizeof(convscope::elements::" + std::string(name) +
             ") == " + std::to_string(size) + ");";
  }
  for (const auto& [dtype, gpu] : {std::pair{DType::Float16, 90},
                                   {DType::BFloat16, 75},
                                   {DType::Float32, 80},
                                   {DType::Float64, 990}}) {
    for (const char* name : {ToChannelsLast::kName, ToContiguous::kName, AddBias::kName,
                             SumPlanes::kName, SumColumns::kName, FinishSums::kName}) {
      const std::string image = compile_kernels(layout_or_bias_source(name, dtype) + sizes, gpu);
      EXPECT(has_kernel(image, name), name);
      EXPECT(has_kernel(image, AddBias::kName) == (name == AddBias::kName), name);
    }
  }
}

TEST(the_implicit_gemm_compiles_where_there_are_tensor_cores_for_it) {
  use_new_cache("implicit");
  const std::string size = "static_assert(sizeof(convscope::implicit_gemm::GemmArguments) == " +
                           std::to_string(sizeof(implicit_gemm::GemmArguments)) + ");";
  using namespace implicit_gemm;
  for (const auto& [name, dtype, gpu] : {std::tuple{kLargeKernel, DType::BFloat16, 990},
                                         {kMediumKernel, DType::Float32, 80},
                                         {kNarrowKernel, DType::Float16, 86},
                                         {kSmallKernel, DType::Float32, 990}}) {
    const std::string image = compile_kernels(implicit_gemm_source(name, dtype) + size, gpu);
    EXPECT(has_kernel(image, name), name);
  }
  const std::string refusal = refusal_of(implicit_gemm_source(kSmallKernel, DType::Float16), 75);
  EXPECT(refusal.find("8.0") != refusal.npos);
}

TEST(a_kernel_for_any_size_has_one_source) {
  const auto source_for = [](const char* input, bool any_size) {
    const Problem p = Problem::parse({{"input", input}, {"weight", "8,1,3,3"}, {"groups", "8"}});
    return direct_source(p, *direct::program_for(p, any_size));
  };
  EXPECT(source_for("1,8,20,31", true) == source_for("5,8,300,64", true));
  EXPECT(source_for("1,8,20,31", false) != source_for("5,8,300,64", false));
}

TEST(the_live_checks_kernels_compile_and_lay_their_arguments_out_as_the_host_does) {
  use_new_cache("live_check");
  std::string source = live_check_source();
  for (const auto& [name, size] : {std::pair{"Scan", sizeof(kernels::Scan)},
                                   {"Fingerprinting", sizeof(kernels::Fingerprinting)},
                                   {"Inquiry", sizeof(kernels::Inquiry)},
                                   {"Report", sizeof(kernels::Report)}}) {
    source += "static_assert(sizeof(convscope::kernels::" + std::string(name) +
              ") == " + std::to_string(size) + ");";
  }
  const std::string image = compile_kernels(source, 90);
  for (const char* name : {"check_scan", "check_fingerprint", "check_range", "check_sample"}) {
    EXPECT(image.find(std::string("convscope_") + name) != image.npos, name);
  }
}

TEST(spare_cores_work_while_a_source_compiles_and_end_with_it) {
  use_new_cache("background");
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  std::atomic<int> begun = 0, ended = 0;
  const auto work = [&](int architecture, std::stop_token stop) {
    begun += architecture == 90;
    compile_kernels(kTinyKernel, architecture);  // the very one that the caller is compiling
    while (!stop.stop_requested()) std::this_thread::yield();
    ++ended;
    throw std::runtime_error("a helper's failure is not the caller's");
  };
  {
    const BackgroundCompile background(work);
    EXPECT(architecture_of_machine_code(compile_kernels(kTinyKernel, 90)) == 90);
    EXPECT(begun == std::min(CPU_COUNT(&cores) - 1, 15) && ended == begun);
    ended = 0;
    compile_kernels(kTinyKernel, 90);  // from the disk
  }
  compile_kernels(kTinyKernel, 80);
  EXPECT(ended == 0);
}

TEST(kernels_are_kept_on_disk) {
  const auto folder = use_new_cache("kept");
  const std::string image = compile_kernels(kTinyKernel, 90);
  // Compiling again would put a new file in its place.
  const auto file = std::filesystem::directory_iterator(folder)->path();
  const auto first = scratch_folder + "/first";
  create_hard_link(file, first);
  EXPECT(compile_kernels(kTinyKernel, 90) == image && equivalent(file, first));
  EXPECT(architecture_of_machine_code(compile_kernels(kTinyKernel, 80)) == 80);
  resize_file(file, file_size(file) - 1);
  EXPECT(compile_kernels(kTinyKernel, 90) == image && !equivalent(file, first));
}
