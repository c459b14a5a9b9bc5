// Saved picks, as an `apply` block looks them up. A table is never changed once a rule has it.
#pragma once

#include <unordered_map>

#include "core/ids.h"
#include "core/problem.h"

namespace convscope {

class PickTable {
 public:
  void add_device(const std::string& device) { devices_[device]; }
  void add(const std::string& device, const Problem& problem,
           const std::optional<std::string>& layer, const Selector& selector);

  bool covers(const std::string& device) const { return devices_.contains(device); }
  bool names_layers() const { return names_layers_; }

  // The layer's own pick, or else the problem's. Null leaves the call to the heuristic.
  const Selector* find(const std::string& device, const Problem& problem,
                       const std::string* layer) const;

 private:
  struct Entry {
    std::optional<Selector> for_any_layer;
    std::map<std::string, Selector> by_layer;
  };

  std::map<std::string, std::unordered_map<Problem, Entry, ProblemHash>> devices_;  // by name
  bool names_layers_ = false;
};

}  // namespace convscope
