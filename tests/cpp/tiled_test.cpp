// The tiled kernels' plans for GPUs that are not at hand, and their sources with the real NVRTC.
#include "core/errors.h"
#include "expect.h"
#include "kernels/tiled/ranking.h"
#include "kernels/tiled/source.h"

namespace convscope::tiled {
namespace {

constexpr Gpu kA100 = {{80, 108, 163 << 10}}, kRtx3090 = {{86, 82, 99 << 10}},
              kRtx4090 = {{89, 128, 99 << 10}}, kH100 = {{90, 132, 227 << 10}},
              kB200 = {{100, 148, 227 << 10}}, kRtx5090 = {{120, 170, 99 << 10}};

Problem layer(const char* pass, const char* dtype, const char* layout, std::string inputs = "32",
              const char* stride = "1,1") {
  return Problem::parse({{"input", "8," + inputs + ",128,128"},
                         {"weight", "32," + inputs + ",3,3"},
                         {"stride", stride},
                         {"pass", pass},
                         {"dtype", dtype},
                         {"layout", layout}});
}

template <class Arguments>
std::string same_size(const char* name) {
  return std::string("static_assert(sizeof(convscope::tiled::") + name +
         ") == " + std::to_string(sizeof(Arguments)) + ");";
}

void expect_kernel(const std::string& source, const std::string& name, const Gpu& gpu) try {
  EXPECT(compile_kernels(source, gpu.architecture).find(".text." + name) != source.npos, name);
} catch (const Refused& refusal) {
  EXPECT(!"it compiles", refusal.what());
}

}  // namespace

TEST(every_listed_tiled_config_fits_its_gpu) {
  for (const Gpu& gpu : {kA100, kRtx4090, kH100}) {
    for (const char* pass : {"forward", "backward_data", "backward_filter"}) {
      const Problem p = layer(pass, "float16", "contiguous", "96");
      const std::vector<Config> listed = configs(p, gpu);
      EXPECT(listed.size() >= 3, pass);
      for (const Config& c : listed) {
        int bytes = plan_gradient(p, c, gpu).value_or(GradientPlan()).shared_bytes;
        for (const TilePlan& plan : plan_tiles(p, c, gpu)) bytes = plan.shared_bytes;
        const int registers = c.teams * c.team_registers() + c.loaders * c.loader_registers();
        EXPECT(0 < bytes && bytes <= gpu.shared_bytes && registers * kTeam <= 64 << 10, pass);
        EXPECT(c.wgmma == (gpu.architecture == 90), pass);
      }
    }
  }
}

// Between them, these rows reach each branch of the sources in each form, and each GPU.
TEST(the_tiled_kernels_compile_from_sm_80_to_sm_120_with_their_arguments_as_the_host_has_them) {
  setenv("CONVSCOPE_CACHE", (scratch_folder + "/tiled").c_str(), 1);
  const std::string of_tiles = same_size<Tiling>("Tiling") + same_size<Packing>("Packing");
  const std::string of_filter = same_size<Gradient>("Gradient") + same_size<Total>("Total");
  for (const auto& [p, gpu, window] :
       {std::tuple{layer("forward", "bfloat16", "contiguous"), kA100, 1},
        {layer("backward_filter", "bfloat16", "channels_last", "3"), kA100, 1},
        {layer("backward_data", "float32", "channels_last", "32", "2,2"), kRtx3090, 1},
        {layer("forward", "float32", "contiguous", "3"), kRtx4090, 1},
        {layer("forward", "float16", "contiguous"), kH100, 3},
        {layer("forward", "float32", "channels_last"), kH100, 3},
        {layer("backward_data", "bfloat16", "contiguous", "32", "2,2"), kH100, 1},
        {layer("backward_filter", "float16", "contiguous"), kH100, 1},
        {layer("backward_data", "float16", "channels_last", "3"), kB200, 1},
        {layer("backward_filter", "float32", "contiguous"), kRtx5090, 1}}) {
    const std::vector<Config> listed = configs(p, gpu);
    const Variant variant(
        p, listed.at(std::ranges::find(listed, window, &Config::window) - listed.begin()));
    const std::string& sizes = variant.of_filter ? of_filter : of_tiles;
    const char* const helper = variant.of_filter ? Total::kName : Packing::kName;
    expect_kernel(main_source(variant) + sizes, variant.name(), gpu);
    if (gpu.architecture != 90) expect_kernel(helper_source(helper, p.dtype), helper, gpu);
  }
}

}  // namespace convscope::tiled
