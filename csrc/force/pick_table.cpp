#include "force/pick_table.h"

namespace convscope {
namespace {

// TF32 means nothing to other types.
Problem pick_key(Problem problem) {
  if (problem.dtype != DType::Float32) problem.allow_tf32 = true;
  return problem;
}

}  // namespace

void PickTable::add(const std::string& device, const Problem& problem,
                    const std::optional<std::string>& layer, const Selector& selector) {
  Entry& entry = devices_[device][pick_key(problem)];
  if (layer) {
    entry.by_layer[*layer] = selector;
    names_layers_ = true;
  } else {
    entry.for_any_layer = selector;
  }
}

const Selector* PickTable::find(const std::string& device, const Problem& problem,
                                const std::string* layer) const {
  const auto& entries = devices_.at(device);
  const auto found = entries.find(pick_key(problem));
  if (found == entries.end()) return nullptr;
  const auto& [for_any_layer, by_layer] = found->second;
  if (layer && by_layer.contains(*layer)) return &by_layer.at(*layer);
  return for_any_layer ? &*for_any_layer : nullptr;
}

}  // namespace convscope
