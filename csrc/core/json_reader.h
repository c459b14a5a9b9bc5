// Reads JSON. The errata file must be read where no Python may run, and torch ships no parser.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace convscope {

struct JsonValue {
  static JsonValue parse(std::string_view text);  // throws std::invalid_argument

  const JsonValue* find(std::string_view key) const;  // null unless it is an object with that key

  std::optional<std::string> text;  // escapes are kept as they are written
  std::optional<double> number;
  std::vector<JsonValue> items;   // of an array or an object
  std::vector<std::string> keys;  // of an object, one for each item
};

}  // namespace convscope
