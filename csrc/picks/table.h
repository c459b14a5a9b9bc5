// Saved picks, as an `apply` block looks them up. A table is never changed once it has been read.
#pragma once

#include "picks/nearest.h"

namespace convscope {

class DevicePicks {
 public:
  explicit DevicePicks(std::vector<Pick> picks);

  // In order: a pick for any batch, the exact problem's, and one for a weight at another address,
  // as when FSDP has made it a view. Each time, the layer's own comes before the problem's.
  // A call with a bias takes a pick that states none, if there is no other.
  // Null leaves the call to `nearby`, and then to the heuristic.
  const Pick* find(const Problem& problem, const std::string* layer) const;
  // The pick whose algorithm a size settles on under `nearby`, if it passes its check, or null.
  const Pick* settled(const Problem& problem, const std::string* layer) const;

  const std::vector<Pick> all;  // in the file's order
  const NearbyPicks nearby;

 private:
  struct ProblemPicks {
    const Pick* for_any_layer = nullptr;
    std::map<std::string, const Pick*> by_layer;
  };

  std::unordered_map<Problem, ProblemPicks, ProblemHash> entries_;
  bool has_any_batch_ = false;
};

// For one version of cuDNN.
struct PickTable {
  // Null if no picks were made for it.
  const DevicePicks* on(const std::string& device) const {
    const auto found = devices.find(device);
    return found == devices.end() ? nullptr : &found->second;
  }

  std::map<std::string, DevicePicks> devices;  // by name
  bool names_layers = false;
  std::string why_unusable;  // for the user, if the file has nothing for this cuDNN
};

}  // namespace convscope
