#include "aten/call_cache.h"

#include <ATen/Context.h>

#include "aten/recurring_map.h"

namespace convscope {
namespace {

constexpr size_t kMostCachedCalls = 2048;

// Everything that the answer depends on.
class CallKey {
 public:
  CallKey(const Arguments& a, const Settings& settings) {
    const at::Context& flags = at::globalContext();
    add({a.transposed, a.groups.expect_int(), flags.userEnabledCuDNN(), flags.deterministicCuDNN(),
         flags.deterministicAlgorithms(), settings.deterministic, settings.allow_tf32,
         a.input.scalar_type() == at::kFloat && tf32_is_overridden(),
         settings.switches.cudnn_enabled, static_cast<int64_t>(settings.entry),
         static_cast<int64_t>(settings.switches.depthwise_kernel)});
    add_tensor(a.input);
    add_tensor(a.weight);
    for (c10::SymIntArrayRef values : {a.stride, a.padding, a.dilation, a.output_padding}) {
      add(c10::asIntArrayRefUnchecked(values));
    }
  }

  void add(at::IntArrayRef values) {
    words_.push_back(values.size());
    words_.append(values.begin(), values.end());
  }

  void add_tensor(const at::Tensor& t) {
    add({static_cast<int64_t>(t.scalar_type()), t.get_device(), alignment_of(t.const_data_ptr())});
    add(t.sizes());
    add(t.strides());
  }

  bool operator==(const CallKey& other) const { return bytes() == other.bytes(); }
  struct Hash {
    size_t operator()(const CallKey& key) const {
      return std::hash<std::string_view>()(key.bytes());
    }
  };

 private:
  std::string_view bytes() const {
    return {reinterpret_cast<const char*>(words_.data()), words_.size() * sizeof(int64_t)};
  }

  c10::SmallVector<int64_t, 80> words_;
};

// The CPU's backends depend on more switches than the key holds.
bool is_cacheable(const Arguments& a, const at::Tensor* third) {
  const auto plain = [](const at::Tensor& t) {
    return t.defined() && t.is_cuda() && t.has_storage();
  };
  return plain(a.input) && plain(a.weight) && (!third || plain(*third));
}

template <class Describe>
const std::vector<Call>& remembered(const CallKey& key, Describe describe) {
  thread_local RecurringMap<CallKey, std::vector<Call>, CallKey::Hash> known;
  if (const auto* found = known.find(key)) {
    if (const auto* next = known.expected()) prefetch(next->data(), next->size());
    return *found;
  }
  if (known.size() >= kMostCachedCalls) known.clear();
  std::vector<Call> calls = describe();
  for (Call& call : calls) call.serial = next_serial();
  return known[key] = std::move(calls);
}

const std::vector<Call>& held_briefly(std::vector<Call> calls) {
  thread_local std::vector<Call> held;
  return held = std::move(calls);
}

}  // namespace

const std::vector<Call>& cached_forward_calls(const Arguments& a,
                                              const std::optional<at::Tensor>& bias,
                                              const Settings& settings) {
  const auto describe = [&] {
    const auto call = forward_call(a, bias, settings);
    return call ? std::vector{*call} : std::vector<Call>();
  };
  const at::Tensor* given_bias = bias && bias->defined() ? &*bias : nullptr;
  if (!is_cacheable(a, given_bias)) return held_briefly(describe());
  CallKey key(a, settings);
  if (given_bias) key.add_tensor(*given_bias);
  return remembered(key, describe);
}

const std::vector<Call>& cached_backward_calls(const Arguments& a, const at::Tensor& grad_output,
                                               std::array<bool, 3> mask) {
  const Settings settings = Settings::current();
  const auto describe = [&] { return backward_calls(a, grad_output, settings, mask); };
  if (!is_cacheable(a, &grad_output)) return held_briefly(describe());
  CallKey key(a, settings);
  key.add({mask[0], mask[1], mask[2]});
  key.add_tensor(grad_output);
  return remembered(key, describe);
}

}  // namespace convscope
