#include "cudnn/policy.h"

#include "aten/switches.h"
#include "expect.h"

using namespace convscope;

namespace {

Versions with_cudnn(int torch, int64_t cudnn) { return {torch, cudnn, cudnn}; }

Candidate assessed(const char* id, const Problem& problem, const Versions& versions, int gpu = 90) {
  Candidate candidate{Selector::parse(id).pattern};
  candidate.uses_cublas = candidate.id.text() == "route:multiplies";
  if (candidate.id.is_cudnn()) candidate.ranks[List::A] = 1;
  Policy(problem, gpu, versions)
      .assess(candidate, predicted_backend(problem, gpu, versions) == "cudnn");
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
    EXPECT(predicted_backend(volume, 90, versions) == (torch == 209 ? "slow_dilated3d" : "cudnn"));
  }
  EXPECT(predicted_backend(volume, 90, with_cudnn(209, 91500)) == "cudnn");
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
    EXPECT(predicted_backend(huge, 90, with_cudnn(211, cudnn)) ==
           (faulty ? "cuda_depthwise2d" : "cudnn"));
  }
  const Versions versions = with_cudnn(211, 91002);
  EXPECT(assessed("native", huge, versions).allowed);
  EXPECT(assessed("eng0", layer("3,32,4096,4096", "channels_last"), versions).allowed);
  EXPECT(assessed("eng0", layer("4,32,4096,4096", "contiguous"), versions).allowed);
}

TEST(nothing_is_handed_to_the_engine_that_is_wrong_past_32_bits) {
  const auto judged = [](const char* input, const char* weight, const char* pass) {
    const Problem problem = Problem::parse(
        {{"input", input}, {"weight", weight}, {"dtype", "bfloat16"}, {"pass", pass}});
    return assessed("eng70_k17=128_k24=16", problem, with_cudnn(211, 91900));
  };
  const Candidate wrong = judged("1,16,11701,11701", "16,16,1,1", "backward_filter");
  EXPECT(!wrong.allowed && wrong.turn.has_value(), wrong.reason);  // PyTorch still picks it
  EXPECT(!judged("4,1,5851,5851", "16,1,1,1", "backward_filter").allowed);
  EXPECT(judged("1,16,11585,11585", "16,16,1,1", "backward_filter").allowed);
  EXPECT(judged("1,16,11701,11701", "16,16,1,1", "forward").allowed);
}

TEST(bfloat16_skips_cudnn_before_ampere) {
  Problem problem =
      Problem::parse({{"input", "2,8,9,9"}, {"weight", "8,8,3,3"}, {"dtype", "bfloat16"}});
  EXPECT(predicted_backend(problem, 80) == "cudnn" && predicted_backend(problem, 75) == "slow2d");
  problem.dilation[0] = 2;
  EXPECT(predicted_backend(problem, 70) == "slow_dilated2d");
  problem.transposed = true;
  EXPECT(predicted_backend(problem, 70) == "slow_transpose2d");
  problem.dtype = DType::Float16;
  EXPECT(predicted_backend(problem, 70) == "cudnn");
}

TEST(the_depthwise_flag_vetoes_cudnn_only_where_pytorch_reads_it) {
  using Fields = std::map<std::string, std::string>;
  const auto vetoed = [](Fields fields) {
    fields.insert(
        {{"input", "2,32,9,9"}, {"weight", "32,1,3,3"}, {"groups", "32"}, {"dtype", "float16"}});
    return !Switches{true, Switches::Depthwise::Native}.veto(Problem::parse(fields)).empty();
  };
  EXPECT(vetoed({}) && vetoed({{"input", "2,32,9"}, {"weight", "32,1,3"}, {"stride", "2"}}));
  for (const Fields& other :
       std::vector<Fields>{{{"layout", "channels_last"}},
                           {{"dtype", "bfloat16"}},
                           {{"dilation", "2,2"}},
                           {{"stride", "1,2"}},
                           {{"input", "2,32,9,9,9"}, {"weight", "32,1,3,3,3"}},
                           {{"input", "2,16,9,9"}, {"weight", "16,1,3,3"}, {"groups", "16"}},
                           {{"input", "4,32,4096,4096"}}}) {
    EXPECT(!vetoed(other), other.begin()->second);
  }
}

TEST(no_pick_leads_a_deterministic_job_to_a_cublas_that_would_raise) {
  Problem problem = Problem::parse({{"input", "2,8,8,8"}, {"weight", "8,8,1,1"}});
  const Versions older = with_cudnn(209, 91002), newer = with_cudnn(210, 91002);
  for (const char* id : {"native", "route:multiplies", "route:crop/native"}) {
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
