// Makes algorithms of every kind for one problem. The device must be current.
#pragma once

#include "aten/algorithm.h"
#include "core/catalog.h"

namespace convscope {

class Factory {
 public:
  // Return true to stop. Throw Refused to turn this algorithm down and be offered the next.
  using Taker = std::function<bool(std::unique_ptr<Algorithm>)>;
  // Why an algorithm is not wanted, judged before its plan is built; empty if it is wanted.
  using Objection = std::function<std::string(const std::string& id, Notes notes)>;

  Factory(const Problem& problem, int device) : problem_(problem), device_(device) {}

  // Offers, best first, what `selector` stands for; if it is empty, what PyTorch's heuristic mode
  // would try. Throws Refused, with the first reason met, if none is taken.
  void offer(const std::string& selector, const Taker& take, const Objection& object = nullptr);
  std::unique_ptr<Algorithm> make(const std::string& selector);

  // `native`, and each route that applies, with at most `engines` inner algorithms each.
  std::vector<Candidate> route_candidates(size_t engines);

  Catalog& catalog();  // throws Refused on the CPU

 private:
  std::unique_ptr<Algorithm> make_route(const std::string& selector);

  Problem problem_;
  int device_;
  std::optional<Catalog> catalog_;
};

}  // namespace convscope
