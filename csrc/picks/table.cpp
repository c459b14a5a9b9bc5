#include "picks/table.h"

namespace convscope {
namespace {

Problem any_batch_key(Problem problem) {
  problem.input[0] = -1;
  problem.alignment = Problem().alignment;
  return pick_key(problem);
}

}  // namespace

DevicePicks::DevicePicks(std::vector<Pick> picks) : all(std::move(picks)), nearby(all) {
  for (const Pick& pick : all) {
    auto& entry = entries_[pick.any_batch ? any_batch_key(pick.problem) : pick_key(pick.problem)];
    (pick.layer ? entry.by_layer[*pick.layer] : entry.for_any_layer) = &pick;
    has_any_batch_ |= pick.any_batch;
  }
}

const Pick* DevicePicks::find(const Problem& problem, const std::string* layer) const {
  const auto entry_at = [&](const Problem& key) {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : &found->second;
  };
  const auto look_up = [&](const Problem& key) -> const Pick* {
    const std::array found = {entry_at(key),
                              key.has_bias() ? entry_at(key.with_bias(Bias::None)) : nullptr};
    for (const ProblemPicks* entry : found) {
      if (entry && layer && entry->by_layer.contains(*layer)) return entry->by_layer.at(*layer);
    }
    for (const ProblemPicks* entry : found) {
      if (entry && entry->for_any_layer) return entry->for_any_layer;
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

const Pick* DevicePicks::settled(const Problem& problem, const std::string* layer) const {
  if (const Pick* own = find(problem, layer)) return own;
  const NearbyPick* other = nearby.named_for(problem, layer);
  if (!other) other = nearby.nearest(problem, layer);
  return other && other->selector ? &other->source : nullptr;
}

}  // namespace convscope
