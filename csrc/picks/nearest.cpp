#include "picks/nearest.h"

#include <algorithm>
#include <cmath>

namespace convscope {
namespace {

// The axes' ratios, multiplied. python/convscope/values/families.py times sizes this far apart.
constexpr double kReach = 4;
constexpr double kRounding = 1e-9;
// At other sizes, picks that led by this much lost to the heuristic in 1 case of 128. Those that
// led by less lost in 12 of 90.
constexpr double kClearLead = 1.3;

Problem family_key(Problem problem) {
  problem.input = {-1, problem.input[1], -1, -1, -1};
  return pick_key(problem);
}

// `family` is in order of size. A slim lead counts once it has held at the next size too.
bool holds_at_other_sizes(const std::vector<const Pick*>& family, size_t place) {
  const Pick& pick = *family[place];
  // A job cannot tell beforehand what a route's temporary tensors will take.
  if (pick.max_workspace && !pick.selector.pattern.is_cudnn()) return false;
  // PyTorch goes there unasked.
  if (pick.selector.pattern.is_native() && pick.heuristic == pick.selector.text) return false;
  const auto agrees = [&](size_t other) {
    return other < family.size() && family[other]->selector.text == pick.selector.text;
  };
  return (pick.time_us && pick.heuristic_us >= kClearLead * pick.time_us) || agrees(place - 1) ||
         agrees(place + 1);
}

}  // namespace

NearbyPicks::Logarithms NearbyPicks::logarithms_of(const Problem& problem) {
  Logarithms sizes;
  std::ranges::transform(problem.input, sizes.begin(), [](int64_t n) { return std::log(n); });
  return sizes;
}

NearbyPicks::NearbyPicks(const std::vector<Pick>& picks) {
  std::unordered_map<Problem, std::vector<const Pick*>, ProblemHash> timed;
  for (const Pick& pick : picks) {
    if (pick.any_batch || (!pick.time_us && pick.sizes.empty())) continue;
    timed[family_key(pick.problem)].push_back(&pick);
  }
  for (auto& [key, family] : timed) {
    std::ranges::stable_sort(family, {}, [](auto pick) { return pick->problem.elements(kInput); });
    std::map<std::string, std::shared_ptr<std::atomic<bool>>> checked;  // by any-size kernel
    for (size_t place = 0; place < family.size(); ++place) {
      const Pick& pick = *family[place];
      NearbyPick& nearby = all_.emplace_back(NearbyPick{pick, std::nullopt});
      if (holds_at_other_sizes(family, place)) {
        nearby.selector.emplace(pick.selector).at_once = pick.selector.exact;
      }
      if (pick.any_size) {
        auto& was_checked = checked[pick.any_size->text];
        if (!was_checked) was_checked = std::make_shared<std::atomic<bool>>(false);
        nearby.any_size = &all_.emplace_back(NearbyPick{pick, pick.any_size, nullptr, was_checked});
      }
      families_[key].emplace_back(logarithms_of(pick.problem), &nearby);
      Problem other = pick_key(pick.problem);
      for (const auto& input : pick.sizes) {
        other.input = input;
        named_.emplace(other, &nearby);
      }
    }
  }
}

const NearbyPick* NearbyPicks::named_for(const Problem& problem, const std::string* layer) const {
  const NearbyPick* best = nullptr;
  for (auto [entry, end] = named_.equal_range(pick_key(problem)); entry != end; ++entry) {
    const Pick& source = entry->second->source;
    if (source.serves(layer) && (!best || source.layer)) best = entry->second;
  }
  return best || !problem.has_bias() ? best : named_for(problem.with_bias(Bias::None), layer);
}

const NearbyPick* NearbyPicks::nearest(const Problem& problem, const std::string* layer) const {
  const auto family = families_.find(family_key(problem));
  if (family == families_.end()) {
    return problem.has_bias() ? nearest(problem.with_bias(Bias::None), layer) : nullptr;
  }
  const Logarithms wanted = logarithms_of(problem);
  const NearbyPick* best = nullptr;
  double least = std::log(kReach) + kRounding;
  for (const auto& [sizes, nearby] : family->second) {
    if (!nearby->source.serves(layer)) continue;
    double distance = nearby->source.layer ? -kRounding : 0;  // the layer's own wins a tie
    for (size_t i = 0; i < sizes.size(); ++i) distance += std::abs(sizes[i] - wanted[i]);
    if (distance < least) best = nearby, least = distance;
  }
  return best;
}

}  // namespace convscope
