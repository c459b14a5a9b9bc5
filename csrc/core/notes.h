// What is worth knowing about an algorithm's numerics and behaviour.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace convscope {

using Notes = uint32_t;

// The low bits are numbered as cudnnBackendNumericalNote_t is.
constexpr Notes kTensorCore = 1u << 0;
constexpr Notes kDownConverts = 1u << 1;
constexpr Notes kFft = 1u << 3;
constexpr Notes kNondeterministic = 1u << 4;
constexpr Notes kWinograd = 1u << 5;
constexpr int kNumericalNoteBits = 24;
constexpr Notes kRuntimeCompiled = 1u << 24;
constexpr Notes kSpreadsNonFinite = 1u << 25;
constexpr Notes kLosesNonFinite = 1u << 26;  // only the result check can tell

std::vector<std::string> note_names(Notes notes);
Notes note_named(const std::string& name);  // 0 if there is none

}  // namespace convscope
