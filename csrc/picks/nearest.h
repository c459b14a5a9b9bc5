// Tuned picks, as seen from the sizes that were not tuned.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <unordered_map>

#include "picks/pick.h"

namespace convscope {

struct NearbyPick {
  const Pick& source;
  std::optional<Selector> selector;  // none if the source's lead is too slim for other sizes
  // Runs a new size's first calls, so that no plan is built for them.
  const NearbyPick* any_size = nullptr;
  // In an any-size kernel. Its code is the same at every size, so one check serves the family.
  std::shared_ptr<std::atomic<bool>> was_checked = nullptr;
};

class NearbyPicks {
 public:
  explicit NearbyPicks(const std::vector<Pick>& picks);  // which must outlive it
  NearbyPicks(const NearbyPicks&) = delete;

  // The one whose tune was given this very size, or null.
  const NearbyPick* named_for(const Problem& problem, const std::string* layer) const;
  // The nearest of the family within reach, or null. It may have no selector, and then a further
  // one is not asked: the lead has been seen to fade in this direction.
  const NearbyPick* nearest(const Problem& problem, const std::string* layer) const;

 private:
  using Logarithms = std::array<double, 5>;
  static Logarithms logarithms_of(const Problem& problem);

  std::deque<NearbyPick> all_;
  std::unordered_map<Problem, std::vector<std::pair<Logarithms, const NearbyPick*>>, ProblemHash>
      families_;
  std::unordered_multimap<Problem, const NearbyPick*, ProblemHash> named_;
};

}  // namespace convscope
