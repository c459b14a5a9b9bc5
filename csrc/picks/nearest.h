// Tuned picks, as seen from the sizes that were not tuned.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <unordered_map>

#include "core/ids.h"
#include "core/problem.h"

namespace convscope {

struct Lender {
  Shape input;  // that it was timed at
  std::optional<std::string> layer;
  std::optional<Selector> selector;  // none if its lead is too slim to lend
  // What its tune kept to.
  std::optional<int64_t> max_workspace;
  bool may_spread_nan = false;

  // A kernel for any size, which runs a new size's first calls so that no plan is built for them.
  std::shared_ptr<const Lender> stand_in = nullptr;
  // In a stand-in. Its code is the same at every size, so a family's first check serves the rest.
  std::shared_ptr<std::atomic<bool>> was_checked = nullptr;
};

// For one device. python/convscope/values/families.py decides who may lend, and how far.
class Lenders {
 public:
  // `reach` is a product of ratios, one for each axis. `stands_for` are input sizes.
  void add(const Problem& problem, Lender lender, std::optional<Selector> stand_in, double reach,
           const std::vector<Shape>& stands_for);

  // The one that tuning named for this very size, or null.
  const Lender* named_for(const Problem& problem) const;
  // The nearest of the family that has this size within its reach, or null. It may have nothing to
  // lend, and then a further one is not asked: the lead has been seen to fade in this direction.
  const Lender* nearest(const Problem& problem, const std::string* layer) const;

 private:
  using Logarithms = std::array<double, 5>;
  struct Member {
    Logarithms sizes;
    double reach;  // a logarithm too
    std::shared_ptr<const Lender> lender;
  };

  static Logarithms logarithms_of(const Problem& problem);

  std::unordered_map<Problem, std::vector<Member>, ProblemHash> families_;
  std::unordered_map<Problem, std::shared_ptr<const Lender>, ProblemHash> named_;
};

}  // namespace convscope
