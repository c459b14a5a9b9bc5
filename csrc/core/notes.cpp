#include "core/notes.h"

namespace convscope {
namespace {

std::string note_name(int bit) {
  static const std::vector<std::string> numerical = {"tensor_core",
                                                     "down_converts_inputs",
                                                     "reduced_precision_reduction",
                                                     "fft",
                                                     "nondeterministic",
                                                     "winograd",
                                                     "winograd_tile_4x4",
                                                     "winograd_tile_6x6",
                                                     "winograd_tile_13x13",
                                                     "strict_nan_propagation"};
  if (bit < static_cast<int>(numerical.size())) return numerical[bit];
  if (1u << bit == kRuntimeCompiled) return "runtime_compiled";
  if (1u << bit == kSpreadsNonFinite) return "spreads_nan_and_inf";
  if (1u << bit == kLosesNonFinite) return "loses_nan_or_inf";
  return "note_" + std::to_string(bit);  // newer than this list
}

}  // namespace

std::vector<std::string> note_names(Notes notes) {
  std::vector<std::string> names;
  for (int bit = 0; bit < 32; ++bit) {
    if (notes >> bit & 1) names.push_back(note_name(bit));
  }
  return names;
}

Notes note_named(const std::string& name) {
  for (int bit = 0; bit < 32; ++bit) {
    if (note_name(bit) == name) return 1u << bit;
  }
  return 0;
}

}  // namespace convscope
