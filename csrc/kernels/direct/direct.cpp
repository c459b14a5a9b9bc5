// Multiplies and adds, tap by tap, in a kernel compiled for the shape. With few channels in a group
// there is no matrix product worth the name, and cuDNN and PyTorch run far above the memory floor.
#include <c10/cuda/CUDAStream.h>

#include "core/rounding.h"
#include "gpu/launcher.h"
#include "kernels/common/route.h"
#include "kernels/direct/direct_plan.h"

namespace convscope::direct {

constexpr int kWaveOnCpu = 16;

struct KernelPair {
  Kernel main, helper;
  int wave = kWaveOnCpu;  // the blocks that run at once
};

KernelPair kernels_for(const Problem& p, const CompiledCuts& program) {
  const bool filter = p.pass == Pass::BackwardFilter;
  std::string variant(reinterpret_cast<const char*>(&program), sizeof program);
  variant += {static_cast<char>(p.dtype), filter};
  const Module& module =
      Module::cached("direct", std::move(variant), [&] { return direct_source(p, program); });
  const Kernel main = module[filter ? "convscope_direct_correlate" : "convscope_direct_convolve"];
  return {main, module[filter ? "convscope_direct_reduce" : "convscope_direct_pack_filter"],
          main.blocks_at_once(kThreads)};
}

// One call: the tensors in the kernels' terms, and how many blocks each kernel takes.
struct DirectCall {
  TileCuts plan;  // with the call's lengths
  Lengths lengths;
  KernelPair kernels;
  int batch;
  bool filter;  // the pass is backward_filter
  Element *source, *weight, *bias, *target;

  int blocks_in_part() const { return plan.all_bands() * (plan.channel_tiles() / plan.lanes); }
  // For the tiles of one strip. In backward_filter they are turns, which the parts share out.
  int blocks_in_strip() const {
    const int across = filter ? plan.lanes : plan.channel_tiles();
    return pieces_of(batch * plan.tiles_in_sample() * across, kThreads);
  }
  int at_once() const {
    return filter ? std::max(kernels.wave / blocks_in_part(), 1) : kernels.wave;
  }
  // backward_filter fills the GPU once. The order of its sums is fixed for a GPU model.
  int parts() const { return std::min(at_once(), blocks_in_strip() * plan.strips()); }
  Offset scratch_size() const {
    return filter ? Offset{parts()} * plan.sums() : plan.in_place() ? 0 : plan.weights();
  }
  unsigned main_blocks() const {
    return filter ? parts() * blocks_in_part() : blocks_in_strip() * plan.strips();
  }
  unsigned helper_blocks() const { return ceil_div(plan.sums(), filter ? kFinishLanes : kThreads); }
  const void* weights(const void* scratch) const { return plan.in_place() ? weight : scratch; }

  void on_gpu(cudaStream_t stream, void* scratch) const {
    if (filter) {
      kernels.main(main_blocks(), kThreads, stream, lengths, batch, parts(), source, target,
                   scratch);
      kernels.helper(helper_blocks(), kThreads, stream, parts(), scratch, weight, bias);
    } else {
      if (!plan.in_place()) kernels.helper(helper_blocks(), kThreads, stream, weight, scratch);
      kernels.main(main_blocks(), kThreads, stream, lengths, batch, source, weights(scratch), bias,
                   target);
    }
  }

  void on_cpu(Number* scratch) const {
    std::vector<Number> shared(
        std::max((kLargestBand + kWidestTile) * kWarp, kThreads / kWarp * plan.warp_stage()));
    const unsigned main = main_blocks() * kThreads, helper = helper_blocks() * kThreads;
    if (filter) {
      for (unsigned i = 0; i < main; ++i) {
        (plan.sliding ? correlate<true> : correlate<false>)(plan, i / kThreads, i % kThreads, batch,
                                                            parts(), source, target, scratch,
                                                            shared.data());
      }
      for (unsigned i = 0; i < helper; ++i) {
        finish(plan, i / kThreads, i % kThreads, parts(), scratch, weight, bias, shared.data());
      }
    } else {
      for (unsigned i = 0; i < helper && !plan.in_place(); ++i)
        pack_filter(plan, i, weight, scratch);
      for (unsigned i = 0; i < main; ++i) {
        (plan.sliding ? convolve<true> : convolve<false>)(plan, i / kThreads, i % kThreads, batch,
                                                          source, weights(scratch), bias, target,
                                                          shared.data());
      }
    }
  }
};

at::Tensor run(const Problem& p, const Tensors& given, bool any_size) {
  const at::TensorOptions asked = options_of(p, given);
  const bool gpu = asked.device().is_cuda();
  const at::TensorOptions options = gpu ? asked : asked.dtype(at::kDouble);
  Tensors t;
  t[p.result()] = empty_for(p, p.result(), options);
  for (Role role : p.operands()) {
    t[role] = aligned(gpu ? given[role] : given[role].to(at::kDouble),
                      memory_format(p.rank + 2, p.channels_last), elements::kWidestAccess);
  }
  if (given[kBias].defined())
    t[kBias] = (gpu ? given[kBias] : given[kBias].to(at::kDouble)).contiguous();
  const auto data = [&](Role role) {
    return static_cast<Element*>(t[role].defined() ? const_cast<void*>(t[role].const_data_ptr())
                                                   : nullptr);
  };
  const bool upward = p.pass == Pass::BackwardData;
  const int device = options.device().index();
  const CompiledCuts program = *program_for(p, any_size);
  const Lengths lengths = lengths_of(p);
  DirectCall launch{.plan = with_lengths(program.plan, lengths, program.free_axes),
                    .lengths = lengths,
                    .kernels = gpu ? kernels_for(p, program) : KernelPair(),
                    .batch = static_cast<int>(p.input[0]),
                    .filter = p.result() == kWeight,
                    .source = data(upward ? kOutput : kInput),
                    .weight = data(kWeight),
                    .bias = data(kBias),
                    .target = data(upward ? kInput : kOutput)};
  if (launch.plan.sliding) {
    launch.plan.height = launch.lengths.height =
        strip_height(launch.plan.rows.target, launch.blocks_in_strip(), launch.at_once());
  }
  const size_t number_bytes = std::max(options.dtype().itemsize(), sizeof(float));
  const at::Tensor scratch = scratch_bytes(launch.scratch_size() * number_bytes, options.device());
  if (!gpu) {
    launch.on_cpu(static_cast<Number*>(scratch.data_ptr()));
    if (launch.filter && launch.bias) given[kBias].copy_(t[kBias]);
    return t[p.result()].to(asked.dtype());
  }
  launch.on_gpu(c10::cuda::getCurrentCUDAStream(device).stream(), scratch.data_ptr());
  return t[p.result()];
}

Route route_for(bool any_size) {
  return {.needs =
              "few channels in a group (in times out at most 128, or 1,024 with 4 or fewer on one "
              "side), and strides of 8 or less with no wide dilation",
          .adds_bias = true,
          .sums_bias = true,
          .notes = [=](const Problem&) { return any_size ? 0 : kRuntimeCompiled; },
          .applies = [=](const Problem& p) { return program_for(p, any_size).has_value(); },
          .run = [=](const Problem& p, const Tensors& t,
                     const Algorithm*) { return run(p, t, any_size); },
          .sources =
              [=](const Problem& p, const Parameters&) {
                return Sources{direct_source(p, *program_for(p, any_size))};
              }};
}

Route one_size() { return route_for(false); }
Route any_size() {
  return route_for(true);
}  // compiled once for a layer, whatever its batch and sides

}  // namespace convscope::direct
