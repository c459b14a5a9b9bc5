// Saved picks, as an `apply` block looks them up. A table is never changed once a rule has it.
#pragma once

#include "picks/nearest.h"

namespace convscope {

struct Pick {
  Selector selector;
  std::array<int64_t, 3> alignment;  // that it was made for, by Role
};

// TF32 means nothing to other types.
inline Problem pick_key(Problem problem) {
  if (problem.dtype != DType::Float32) problem.allow_tf32 = true;
  return problem;
}

class PickTable {
 public:
  void add_device(const std::string& device) { devices_[device]; }
  // With `any_batch` it holds at every batch size and address, so that a sample's bits do too.
  void add(const std::string& device, const Problem& problem,
           const std::optional<std::string>& layer, const Selector& selector, bool any_batch);

  Lenders& lenders(const std::string& device) { return devices_[device].lenders; }
  const Lenders& lenders(const std::string& device) const { return devices_.at(device).lenders; }

  // The picks that may have kernels to compile, in the order that they were added.
  using Routed = std::vector<std::pair<Problem, AlgorithmId>>;
  const Routed& routed(const std::string& device) const { return devices_.at(device).routed; }

  bool covers(const std::string& device) const { return devices_.contains(device); }
  bool names_layers() const { return names_layers_; }

  // In order: a pick for any batch, the exact problem's, and one for a weight at another address,
  // as when FSDP has made it a view. Each time, the layer's own comes before the problem's.
  // A call with a bias takes a pick that states none, if there is no other.
  // Null leaves the call to the lenders, and then to the heuristic.
  const Pick* find(const std::string& device, const Problem& problem,
                   const std::string* layer) const;

 private:
  struct Entry {
    std::optional<Pick> for_any_layer;
    std::map<std::string, Pick> by_layer;
  };

  struct Device {
    std::unordered_map<Problem, Entry, ProblemHash> entries;
    Lenders lenders;
    Routed routed;
  };

  std::map<std::string, Device> devices_;  // by name
  bool names_layers_ = false, has_any_batch_ = false;
};

}  // namespace convscope
