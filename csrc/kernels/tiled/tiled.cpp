// Tensor-core kernels that read and write a layer's tensors as they are. An implicit GEMM loads its
// input again for every tap, and cuDNN's want channels last. These load a tile and its halo once.
#include <c10/cuda/CUDAStream.h>

#include "kernels/common/layouts.h"
#include "kernels/common/phased.h"
#include "kernels/common/route.h"
#include "kernels/tiled/on_host.h"
#include "kernels/tiled/ranking.h"
#include "kernels/tiled/source.h"

namespace convscope::tiled {

constexpr const char* kParameters[] = {"wgmma",   "channels", "products", "teams",
                                       "loaders", "parcels",  "window"};
using Numbers = std::array<int, std::size(kParameters)>;  // a Config's members
constexpr int kSharedBytesOfRtx = 99 << 10;

Config config_of(const Parameters& parameters) {
  const auto config = std::bit_cast<Config>(values_of(parameters, kParameters));
  if (!config.is_known()) throw Refused("this route has no kernel with these parameters");
  return config;
}

std::vector<Parameters> ranked_parameters(const Problem& p, const GpuLimits& limits) {
  std::vector<Parameters> all;
  for (const Config& config : configs(p, {limits})) {
    Parameters& parameters = all.emplace_back();
    for (int i = 0; const int value : std::bit_cast<Numbers>(config)) {
      parameters[kParameters[i++]] = value;
    }
  }
  return all;
}

// Channels-last tensors must start on a vector. Contiguous ones may start anywhere.
at::Tensor readable(const Problem& p, const at::Tensor& tensor) {
  return !p.channels_last && tensor.is_contiguous() ? tensor : laid_out(tensor, p.channels_last);
}

void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? const_cast<void*>(tensor.const_data_ptr()) : nullptr;
}

template <class Plan, class Arguments>
void launch_main(const Variant& variant, const Plan& plan, const Arguments& arguments,
                 const at::Tensor& like) {
  const Config& c = variant.config;
  if (!like.is_cuda()) {
    return with_host_type(like, [&]<class T>(T) {
      if constexpr (sizeof(T) <= 4) run_on_host<T>(plan, c);
    });
  }
  const std::string key(reinterpret_cast<const char*>(&variant), sizeof variant);
  Module::cached("tiled", key, [&] { return main_source(variant); })[variant.name()].with_shared(
      plan.shared_bytes)(plan.blocks, c.threads(),
                         c10::cuda::getCurrentCUDAStream(like.get_device()).stream(), arguments);
}

at::Tensor run_tiles(const Problem& p, const Tensors& t, const Variant& variant,
                     const std::vector<TilePlan>& plans) {
  const at::Tensor source = readable(p, t[p.pass == Pass::Forward ? kInput : kOutput]);
  const at::Tensor filter = packed(t[kWeight], p.channels_last);
  const at::Tensor bias = t[kBias].defined() ? t[kBias].contiguous() : at::Tensor();
  at::Tensor result = empty_for(p, p.result(), source.options());
  for (TilePlan plan : plans) {
    const at::Tensor scratch = scratch_bytes(plan.workspace_bytes(), source.device());
    plan.bind(source.const_data_ptr(), filter.const_data_ptr(), data_or_null(bias),
              result.mutable_data_ptr(), scratch.mutable_data_ptr());
    launch_phased(plan.packing, plan.packing_blocks(), 0, result, helper_source);
    launch_main(variant, plan, plan.tiling, result);
  }
  return result;
}

at::Tensor run_gradient(const Problem& p, const Tensors& t, const Variant& variant,
                        GradientPlan plan) {
  const at::Tensor input = readable(p, t[kInput]), output = readable(p, t[kOutput]);
  at::Tensor result = empty_for(p, kWeight, input.options());
  const at::Tensor scratch = scratch_bytes(plan.workspace_bytes(), input.device());
  plan.bind(input.const_data_ptr(), output.const_data_ptr(), data_or_null(t[kBias]),
            result.mutable_data_ptr(), scratch.mutable_data_ptr());
  launch_main(variant, plan, plan.gradient, result);
  launch_phased(plan.total, plan.total_blocks(), 0, result, helper_source);
  return result;
}

Route::Run planned(const Problem& problem, const Parameters& parameters, const GpuLimits& limits) {
  const Variant variant(problem, config_of(parameters));
  const Config& c = variant.config;
  Gpu gpu{limits};
  if (c.wgmma > gpu.has_wgmma()) throw Refused("only a GPU of sm_90 has wgmma");
  // There mma.sync is never listed. It is run to see what other GPUs would, so it gets their room.
  if (c.wgmma < takes_wgmma(problem, gpu))
    gpu.shared_bytes = std::min(gpu.shared_bytes, kSharedBytesOfRtx);
  if (const auto plan = plan_gradient(problem, c, gpu)) {
    return [variant, plan = *plan](const Problem& p, const Tensors& t, const Algorithm*) {
      return run_gradient(p, t, variant, plan);
    };
  }
  std::vector<TilePlan> plans = plan_tiles(problem, c, gpu);
  if (plans.empty()) {
    throw Refused(
        "these parameters do not suit this problem's filter, or this GPU's registers "
        "and shared memory");
  }
  return [variant, plans = std::move(plans)](const Problem& p, const Tensors& t, const Algorithm*) {
    return run_tiles(p, t, variant, plans);
  };
}

Sources sources(const Problem& p, const Parameters& parameters) {
  const Variant variant(p, config_of(parameters));
  return {main_source(variant),
          helper_source(variant.of_filter ? Total::kName : Packing::kName, p.dtype)};
}

Route route() {
  return {
      .needs =
          "a 16-bit type or TF32; a last stride of 1, 2, 4, 8 or 16; and, to read channels-last, "
          "groups whose channels fill 16 bytes",
      .adds_bias = true,
      .sums_bias = true,
      .first_architecture = 80,
      .notes = [](const Problem&) { return kTensorCore; },
      .applies = has_boxes,
      .configs = ranked_parameters,
      .configured = planned,
      .sources = sources};
}

}  // namespace convscope::tiled
