// Reads JSON. Picks and errata must be read where no Python may run, and torch ships no parser.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace convscope {

struct JsonValue {
  enum class Type { Null, Boolean, Numeric, Text, Array, Object };

  static constexpr size_t kMostBytes = 256 << 20;

  // From UTF-8, with or without a BOM. Throws std::invalid_argument, also past the limits on size.
  static JsonValue parse(std::string_view text);

  const JsonValue* find(std::string_view key) const;  // null unless it is an object with that key
  const JsonValue& at(std::string_view key) const;    // throws std::invalid_argument instead

  Type type = Type::Null;
  bool is_true = false;
  std::optional<std::string> text;
  std::optional<double> number;
  std::vector<JsonValue> items;   // of an array or an object
  std::vector<std::string> keys;  // of an object, one for each item
};

}  // namespace convscope
