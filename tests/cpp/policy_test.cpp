#include "core/policy.h"

#include "expect.h"

using namespace convscope;

namespace {

Versions with_cudnn(int torch, int64_t cudnn) { return {torch, cudnn, cudnn}; }

Candidate assessed(const char* id, const Problem& problem, const Versions& versions, int gpu = 90) {
  Candidate candidate{Selector::parse(id).pattern};
  if (candidate.id.is_cudnn()) candidate.ranks[List::A] = 1;
  Policy(problem, gpu, versions).assess(candidate, predicted_backend(problem, versions) == "cudnn");
  return candidate;
}

}  // namespace

// PyTorch 2.8 gets this shape wrong with cuDNN 9.10.
TEST(each_torch_meets_the_faulty_3d_engine_its_own_way) {
  const Problem volume = Problem::parse(
      {{"input", "1,16,124,1282,722"}, {"weight", "16,16,1,3,3"}, {"dtype", "bfloat16"}});
  for (const int torch : {208, 209, 210}) {
    const Versions versions = with_cudnn(torch, 91002);
    const Candidate faulty = assessed("eng23", volume, versions);
    EXPECT(!faulty.allowed && faulty.turn.has_value() == (torch == 208), std::to_string(torch));
    EXPECT(faulty.reason.starts_with("PyTorch bans") == (torch == 210), faulty.reason);
    EXPECT(assessed("eng0", volume, versions).allowed);
    EXPECT(predicted_backend(volume, versions) == (torch == 209 ? "slow_dilated3d" : "cudnn"));
  }
  EXPECT(predicted_backend(volume, with_cudnn(209, 91500)) == "cudnn");
}

TEST(huge_channels_last_depthwise_layers_keep_off_the_cudnn_that_gets_them_wrong) {
  const auto layer = [](const char* input, const char* layout) {
    return Problem::parse(
        {{"input", input}, {"weight", "32,1,3,3"}, {"groups", "32"}, {"layout", layout}});
  };
  const Problem huge = layer("4,32,4096,4096", "channels_last");
  for (const auto& [cudnn, faulty] :
       {std::pair{91000, false}, {91001, true}, {91400, true}, {91500, false}}) {
    for (const char* id : {"eng0", "legacy:IMPLICIT_GEMM"}) {
      EXPECT(assessed(id, huge, with_cudnn(208, cudnn)).allowed != faulty, id);
      EXPECT(assessed(id, huge, with_cudnn(211, cudnn)).allowed != faulty, id);
    }
    EXPECT(predicted_backend(huge, with_cudnn(211, cudnn)) ==
           (faulty ? "cuda_depthwise2d" : "cudnn"));
  }
  const Versions versions = with_cudnn(211, 91002);
  EXPECT(assessed("native", huge, versions).allowed);
  EXPECT(assessed("eng0", layer("3,32,4096,4096", "channels_last"), versions).allowed);
  EXPECT(assessed("eng0", layer("4,32,4096,4096", "contiguous"), versions).allowed);
}

TEST(no_pick_leads_a_deterministic_job_to_a_cublas_that_would_raise) {
  Problem problem = Problem::parse({{"input", "2,8,8,8"}, {"weight", "8,8,1,1"}});
  const Versions older = with_cudnn(209, 91002), newer = with_cudnn(210, 91002);
  for (const char* id : {"native", "route:matmul", "route:fft", "route:crop/native"}) {
    unsetenv("CUBLAS_WORKSPACE_CONFIG");
    problem.deterministic = false;
    EXPECT(assessed(id, problem, older).allowed, id);
    problem.deterministic = true;
    EXPECT(!assessed(id, problem, older).allowed && assessed(id, problem, newer).allowed, id);
    EXPECT(assessed(id, problem, older, 0).allowed &&
           assessed("route:direct", problem, older).allowed);
    setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 1);
    EXPECT(assessed(id, problem, older).allowed, id);
  }
  unsetenv("CUBLAS_WORKSPACE_CONFIG");
}
