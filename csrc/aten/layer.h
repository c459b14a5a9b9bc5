// Which module a convolution belongs to. Free of ATen, because the bindings fill it in.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "aten/serial.h"

namespace convscope {

struct Layer {
  std::vector<uintptr_t> owners;    // addresses of the running modules, innermost first
  std::optional<std::string> name;  // within the outermost module
  std::string model;                // that module's class
  bool compiled = false;            // the call came from generated code
  bool replica = false;             // DataParallel made it, so no model knows its address
  bool compiling = false;           // a compiler made the call, to trace or to tune
  std::string why_unnamed = {};     // only for generated code, in words that follow "because"
  Serial serial = next_serial();
};
using LayerPtr = std::shared_ptr<const Layer>;

// The names in the model that a block was given, by address of module or of weight.
using ModelNames = std::unordered_map<uintptr_t, std::string>;

// The layer's name in that model, or its own name if `names` is empty. Null if it has none.
inline const std::string* name_in(const ModelNames& names, const Layer* layer) {
  if (!layer) return nullptr;
  if (names.empty() || layer->replica) return layer->name ? &*layer->name : nullptr;
  for (uintptr_t owner : layer->owners) {
    if (const auto found = names.find(owner); found != names.end()) return &found->second;
  }
  return nullptr;
}

// Finds the layer running on this thread. May take the GIL, so hold no lock when calling it.
using LayerFinder = LayerPtr (*)();

}  // namespace convscope
