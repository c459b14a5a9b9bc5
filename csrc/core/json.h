// Writes JSON. Results leave C++ as JSON text, for Python and the standalone program alike.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace convscope {

class Json {
 public:
  Json() = default;
  Json(bool value) : text_(value ? "true" : "false") {}
  Json(double value);  // NaN and infinities become null
  Json(const std::string& value);
  Json(const char* value) : Json(std::string(value)) {}

  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  Json(T value) : text_(std::to_string(value)) {}

  template <class T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}

  template <class T>
  Json(const std::vector<T>& items) : text_("[") {
    for (const T& item : items) {
      if (text_.size() > 1) text_ += ',';
      text_ += Json(item).text_;
    }
    text_ += ']';
  }

  static Json object(std::initializer_list<std::pair<const char*, Json>> members);
  static Json or_null(const std::string& value) { return value.empty() ? Json() : Json(value); }

  const std::string& text() const { return text_; }

 private:
  std::string text_ = "null";
};

}  // namespace convscope
