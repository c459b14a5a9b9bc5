#include "picks/nearest.h"

#include <algorithm>
#include <cmath>

#include "picks/table.h"

namespace convscope {
namespace {

constexpr double kRounding = 1e-9;

Problem family_key(Problem problem) {
  problem.input = {-1, problem.input[1], -1, -1, -1};
  return pick_key(problem);
}

}  // namespace

Lenders::Logarithms Lenders::logarithms_of(const Problem& problem) {
  Logarithms sizes;
  std::ranges::transform(problem.input, sizes.begin(), [](int64_t n) { return std::log(n); });
  return sizes;
}

void Lenders::add(const Problem& problem, Lender lender, std::optional<Selector> stand_in,
                  double reach, const std::vector<Shape>& stands_for) {
  if (lender.selector) lender.selector->at_once = lender.selector->exact;
  std::vector<Member>& family = families_[family_key(problem)];
  if (stand_in) {
    Lender other = lender;
    other.selector = std::move(stand_in);
    other.was_checked = std::make_shared<std::atomic<bool>>(false);
    for (const Member& member : family) {
      const auto& known = member.lender->stand_in;
      if (known && known->selector->text == other.selector->text)
        other.was_checked = known->was_checked;
    }
    lender.stand_in = std::make_shared<const Lender>(std::move(other));
  }
  const auto shared = std::make_shared<const Lender>(std::move(lender));
  family.push_back({logarithms_of(problem), std::log(reach), shared});
  for (const Shape& input : stands_for) {
    if (input.size() != shared->input.size()) throw std::invalid_argument("sizes of another rank");
    Problem other = pick_key(problem);
    std::ranges::copy(input, other.input.begin());
    named_[other] = shared;
  }
}

const Lender* Lenders::named_for(const Problem& problem) const {
  const auto found = named_.find(pick_key(problem));
  if (found != named_.end()) return found->second.get();
  return problem.has_bias() ? named_for(problem.with_bias(Bias::None)) : nullptr;
}

const Lender* Lenders::nearest(const Problem& problem, const std::string* layer) const {
  const auto family = families_.find(family_key(problem));
  if (family == families_.end()) {
    return problem.has_bias() ? nearest(problem.with_bias(Bias::None), layer) : nullptr;
  }
  const Logarithms wanted = logarithms_of(problem);
  const Lender* best = nullptr;
  double least = INFINITY;
  for (const auto& [sizes, reach, lender] : family->second) {
    if (lender->layer && !(layer && *layer == *lender->layer)) continue;
    double distance = lender->layer ? -kRounding : 0;  // the layer's own wins a tie
    for (size_t i = 0; i < sizes.size(); ++i) distance += std::abs(sizes[i] - wanted[i]);
    if (distance >= least || distance > reach + kRounding) continue;
    best = lender.get();
    least = distance;
  }
  return best;
}

}  // namespace convscope
