// Makes algorithms of every kind for one problem. The device must be current.
#pragma once

#include "aten/algorithm.h"
#include "cudnn/catalog.h"

namespace convscope {

class Factory {
 public:
  // Throw Refused from either to turn an algorithm down and be offered the next.
  using Taker = std::function<void(std::unique_ptr<Algorithm>)>;
  using Screen = std::function<void(const AlgorithmId& id, Notes notes)>;  // before it is built too

  // `veto` says why cuDNN must not be used, or is empty.
  Factory(const Problem& problem, int device, std::string veto);

  // Offers, best first, what `selector` stands for, until one is taken. Throws Refused, with the
  // first reason met, if none is.
  void offer(const Selector& selector, const Taker& take, const Screen& screen = nullptr);
  std::unique_ptr<Algorithm> make(const Selector& selector);

  // `native`, and each route that applies, with at most `engines` configurations or inner
  // algorithms.
  std::vector<Candidate> route_candidates(size_t engines, const std::vector<std::string>& without);

  const std::string& veto() const { return veto_; }
  Catalog& catalog();  // throws the veto, if there is one

 private:
  void offer_route(const Selector& selector, const Taker& take, const Screen& screen);
  void offer_for_retired(const Selector& selector, const Taker& take, const Screen& screen);

  Problem problem_;
  int device_;
  std::string veto_;
  std::optional<Catalog> catalog_;
};

}  // namespace convscope
