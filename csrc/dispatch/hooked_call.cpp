#include "dispatch/hooked_call.h"

#include "aten/device.h"
#include "aten/silence.h"
#include "record/call_listener.h"
#include "record/listener.h"

namespace convscope {
namespace {

// For a pass that the listener did not hear.
Outcome unheard_outcome(const Call& call) {
  Outcome outcome;
  outcome.backend = name_of(call.backend);
  if (call.uses_cudnn()) {
    outcome.reason = attach_listener().empty() ? "no call to cuDNN was seen" : attach_listener();
  } else if (call.device >= 0 && call.backend != Backend::Empty) {
    outcome.algorithm = AlgorithmId::native().text();
  }
  return outcome;
}

std::shared_ptr<const Outcome> with_reason(Outcome outcome, const std::string& reason) {
  if (outcome.reason.empty()) outcome.reason = reason;
  return std::make_shared<Outcome>(std::move(outcome));
}

// For a call that has no pick, and that PyTorch keeps from cuDNN.
std::shared_ptr<const Outcome> unseen_outcome() {
  const auto outcome = std::make_shared<Outcome>();
  outcome->chosen = Chosen::Unseen;
  return outcome;
}

bool made_by_compiler(const CallContext& context) {
  return context.layer && context.layer->compiling;
}

}  // namespace

bool tell_step_hooks(const OpenBlocks& blocks, const CallContext& context, const StepHint& hint,
                     const at::Tensor& input) {
  if (made_by_compiler(context)) return false;
  const int device = input.is_cuda() ? input.get_device() : -1;
  if (is_capturing(device)) {  // then it runs only when it is replayed
    for (const auto& step_hook : blocks.step_hooks) ++step_hook->captured_calls;
    return false;
  }
  const c10::DimVector sizes(input.sizes());
  bool told = false;
  for (const auto& step_hook : blocks.step_hooks) {
    const auto start = step_hook->observe(hint, {sizes.data(), sizes.size()}, device);
    if (!start || capture_is_running) continue;
    // A profiler that is stopped here warns of the operators around this call, which are still
    // open.
    SilentWarnings silent;
    step_hook->step_begins(*start);
    told = true;
  }
  return told;
}

HookedCall::HookedCall(const OpenBlocks& blocks, const CallContext& context, bool benchmark,
                       const StepHint& hint)
    : blocks_(blocks), context_(context), facts_{context.layer.get(), benchmark, false, hint} {
  capture_ = CallCapture::if_captured(context, benchmark, hint);
  for (const auto& recorder : blocks.recorders) {
    if (recorder.get() == traced_recorder && !capture_) {
      call_mark_ = std::make_unique<TraceMark>(kCallMark);
    }
    if (!recorder->options.nvtx) continue;
    const std::string* name = name_in(recorder->options.names, context.layer.get());
    label_ = name ? *name : "";
  }
  if ((call_mark_ || capture_) && !label_) label_ = "";  // labels tell passes and trials apart
}

at::Tensor HookedCall::try_forced(const Call& call, const Tensors& operands) {
  if (!context_.rules) return {};
  CallContext context = context_;
  context.epoch = epoch_for(call, context.epoch);
  at::Tensor result;
  NearbyOffer offer = NearbyOffer::AnySizeKernel;
  const bool counts = !made_by_compiler(context);
  const auto attempt = [&]() -> std::shared_ptr<const Outcome> {
    Misses misses;
    const auto decision = decide(context, call, offer, misses);
    const bool is_nearby = decision && decision->nearby;
    offer = is_nearby && decision->nearby->was_checked ? NearbyOffer::Pick : NearbyOffer::Nothing;
    const auto count_misses = [&] {
      for (const auto& [rule, why] : misses) {
        if (counts) count_miss(*rule, why, context, call);
      }
    };
    // A strict block raises before anything runs, but a nearby pick may yet be declined.
    if (!is_nearby) count_misses();
    if (!decision) {
      static const auto& unseen = *new std::shared_ptr<const Outcome>(unseen_outcome());
      const auto is_here = [](const auto& miss) { return miss.second != Miss::OtherDevice; };
      return std::ranges::any_of(misses, is_here) ? unseen : nullptr;
    }
    Tensors tensors = operands;
    auto outcome = carry_out(*decision, context, call, tensors, label_);
    result = std::move(tensors[call.problem.result()]);
    if (outcome->chosen == Chosen::Unknown) return outcome;
    if (is_nearby) count_misses();
    if (counts && (decision->pick || is_nearby)) count_hit(*decision->rule, outcome->chosen);
    return outcome;
  };
  auto outcome = attempt();
  if (!outcome) return {};
  while (outcome->chosen == Chosen::Unknown) {  // a nearby pick has been declined
    const auto instead = attempt();
    if (!instead) break;
    outcome = with_reason(*instead, outcome->reason);
  }
  if (result.defined()) {
    record(call, *outcome);
  } else {
    left_to_pytorch_[static_cast<size_t>(call.problem.pass)] = std::move(outcome);
  }
  return result;
}

void HookedCall::run_stock(const std::vector<Call>& calls, c10::function_ref<void()> stock) {
  if ((blocks_.recorders.empty() && !capture_) || calls.empty()) return stock();
  CallListener listener(calls[0].problem, calls.size() > 1 ? &calls[1].problem : nullptr);
  listener.label = label_;
  for (const auto& recorder : blocks_.recorders) {
    listener.wants_cudnn_json |= recorder->options.keep_cudnn_json;
  }
  {
    std::optional<ProfilerLabel> range;
    if (label_ && !calls.front().uses_cudnn()) {
      // One native call makes both gradients, so its label names the second too.
      range.emplace(*label_, calls.front().problem,
                    calls.size() > 1 ? "backward_filter native" : "native");
    }
    stock();
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    const Outcome& heard = listener.conclude(i);
    const auto& left = left_to_pytorch_[static_cast<size_t>(calls[i].problem.pass)];
    if (!heard.backend.empty() && !left && !calls[i].is_fused()) {
      record(calls[i], heard);
      continue;
    }
    Outcome outcome = heard.backend.empty() ? unheard_outcome(calls[i]) : heard;
    if (calls[i].is_fused() && calls[i].uses_cudnn()) outcome.backend = kFusedBackend;
    if (left) {
      outcome.plan = 0;
      outcome.chosen = left->chosen;
      outcome.reason = left->reason;
      outcome.borrowed_from = left->borrowed_from;
      if (!left->algorithm.empty()) outcome.algorithm = left->algorithm;
    }
    record(calls[i], outcome);
  }
}

void HookedCall::check(const CallTensors& tensors) {
  call_mark_.reset();  // or a timed recording would count the check's kernels as the call's
  for (const DueCheck& check : checks_) check.carry_out(tensors);
}

void HookedCall::count_unrecordable(const at::Tensor& input) {
  for (const auto& recorder : blocks_.recorders) {
    recorder->count_skipped(at::isFloatingType(input.scalar_type())
                                ? "had a zero-sized filter or image"
                                : std::string("had type ") + toString(input.scalar_type()));
  }
}

void HookedCall::record(const Call& call, const Outcome& outcome) {
  if (blocks_.recorders.empty() && !capture_) return;
  if (made_by_compiler(context_)) {
    for (const auto& recorder : blocks_.recorders) {
      recorder->count_skipped("were made by the compiler, to trace or to tune");
    }
    return;
  }
  facts_.captured = is_capturing(call.device);
  if (capture_ && facts_.captured) capture_->add(call, outcome);
  for (const auto& recorder : blocks_.recorders) {
    const auto place = recorder->add(call, outcome, facts_);
    if (place && recorder->options.checker) {
      checks_.emplace_back(*recorder->options.checker, *place, call, outcome);
    }
    if (!call_mark_ || !place || place->list || recorder.get() != traced_recorder) continue;
    const TraceMark row(row_mark(place->row, call.problem.pass, !outcome.trials.empty()));
  }
}

}  // namespace convscope
