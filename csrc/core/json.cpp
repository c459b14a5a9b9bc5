#include "core/json.h"

#include <charconv>
#include <cmath>
#include <cstdio>

namespace convscope {

Json::Json(double value) {
  if (!std::isfinite(value)) return;
  // Unlike printf, to_chars ignores the locale that the host program may have set.
  char digits[32];
  text_.assign(
      digits,
      std::to_chars(digits, digits + sizeof digits, value, std::chars_format::general, 7).ptr);
}

Json::Json(const std::string& value) : text_("\"") {
  for (unsigned char c : value) {
    if (c < 0x20 || c == '"' || c == '\\') {
      char escaped[8];
      std::snprintf(escaped, sizeof escaped, "\\u%04x", c);
      text_ += escaped;
    } else {
      text_ += static_cast<char>(c);
    }
  }
  text_ += '"';
}

Json Json::object(std::initializer_list<std::pair<const char*, Json>> members) {
  Json result;
  result.text_ = "{";
  for (const auto& [key, value] : members) {
    if (result.text_.size() > 1) result.text_ += ',';
    result.text_ += Json(key).text_ + ':' + value.text_;
  }
  result.text_ += '}';
  return result;
}

}  // namespace convscope
