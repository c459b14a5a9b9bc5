#include "core/json_reader.h"

#include <charconv>
#include <stdexcept>

namespace convscope {
namespace {

constexpr int kDeepestNesting = 64;

class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : rest_(text), size_(text.size()) {}

  JsonValue document() {
    take("\xEF\xBB\xBF");
    return value(0);
  }

 private:
  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void require(bool holds) const {
    if (holds) return;
    throw std::invalid_argument("it is not valid JSON at byte " +
                                std::to_string(size_ - rest_.size()));
  }

  std::string rest_of_string() {
    size_t end = 0;
    while (end < rest_.size() && rest_[end] != '"') end += rest_[end] == '\\' ? 2 : 1;
    require(end < rest_.size());
    std::string text(rest_.substr(0, end));
    rest_.remove_prefix(end + 1);
    return text;
  }

  JsonValue value(int depth) {
    require(depth < kDeepestNesting);
    JsonValue read;
    if (const bool object = take("{"); object || take("[")) {
      if (take(object ? "}" : "]")) return read;
      do {
        if (object) {
          require(take("\""));
          read.keys.push_back(rest_of_string());
          require(take(":"));
        }
        read.items.push_back(value(depth + 1));
      } while (take(","));
      require(take(object ? "}" : "]"));
    } else if (take("\"")) {
      read.text = rest_of_string();
    } else if (!take("true") && !take("false") && !take("null")) {
      const auto [end, error] =
          std::from_chars(rest_.data(), rest_.data() + rest_.size(), read.number.emplace());
      require(error == std::errc());
      rest_.remove_prefix(end - rest_.data());
    }
    return read;
  }

  std::string_view rest_;
  size_t size_;
};

}  // namespace

JsonValue JsonValue::parse(std::string_view text) { return JsonReader(text).document(); }

const JsonValue* JsonValue::find(std::string_view key) const {
  for (size_t i = keys.size(); i-- > 0;) {
    if (keys[i] == key) return &items[i];
  }
  return nullptr;
}

}  // namespace convscope
