#include "picks/table.h"

namespace convscope {
namespace {

Problem any_batch_key(Problem problem) {
  problem.input[0] = -1;
  problem.alignment = Problem().alignment;
  return pick_key(problem);
}

}  // namespace

void PickTable::add(const std::string& device, const Problem& problem,
                    const std::optional<std::string>& layer, const Selector& selector,
                    bool any_batch) {
  Entry& entry = devices_[device].entries[any_batch ? any_batch_key(problem) : pick_key(problem)];
  const Pick pick{selector, problem.alignment};
  if (layer) {
    entry.by_layer[*layer] = pick;
  } else {
    entry.for_any_layer = pick;
  }
  if (!selector.pattern.routes.empty())
    devices_[device].routed.emplace_back(problem, selector.pattern);
  names_layers_ |= layer.has_value();
  has_any_batch_ |= any_batch;
}

const Pick* PickTable::find(const std::string& device, const Problem& problem,
                            const std::string* layer) const {
  const auto& entries = devices_.at(device).entries;
  const auto entry_at = [&](const Problem& key) {
    const auto found = entries.find(key);
    return found == entries.end() ? nullptr : &found->second;
  };
  const auto look_up = [&](const Problem& key) -> const Pick* {
    const std::array found = {entry_at(key),
                              key.has_bias() ? entry_at(key.with_bias(Bias::None)) : nullptr};
    for (const Entry* entry : found) {
      if (entry && layer && entry->by_layer.contains(*layer)) return &entry->by_layer.at(*layer);
    }
    for (const Entry* entry : found) {
      if (entry && entry->for_any_layer) return &*entry->for_any_layer;
    }
    return nullptr;
  };
  const Pick* pick = has_any_batch_ ? look_up(any_batch_key(problem)) : nullptr;
  Problem key = pick_key(problem);
  if (!pick) pick = look_up(key);
  for (int64_t bytes = kFullAlignment; !pick && bytes >= size_of(key.dtype); bytes /= 2) {
    key.alignment[kWeight] = bytes;
    pick = look_up(key);
  }
  return pick;
}

}  // namespace convscope
