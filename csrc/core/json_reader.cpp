#include "core/json_reader.h"

#include <charconv>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <utility>

namespace convscope {
namespace {

constexpr int kDeepestNesting = 64;
// A value takes about 100 bytes once read, so text alone is too loose a limit.
constexpr size_t kMostJsonValues = 1 << 25;

class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : rest_(text), size_(text.size()) {}

  JsonValue document() {
    require(size_ <= JsonValue::kMostBytes, "it is larger than the limit of 256 MiB");
    take("\xEF\xBB\xBF");
    JsonValue read = value(0);
    require(take("") && rest_.empty());
    return read;
  }

 private:
  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }

  void require(bool holds, const char* complaint = "it is not valid JSON") const {
    if (holds) return;
    throw std::invalid_argument(complaint + (" at byte " + std::to_string(size_ - rest_.size())));
  }

  char next_character() {
    require(!rest_.empty() && static_cast<unsigned char>(rest_.front()) >= ' ');
    return std::exchange(rest_, rest_.substr(1)).front();
  }

  // Of the four digits at `offset`, or -1.
  int32_t code_unit(size_t offset) const {
    const std::string_view digits = rest_.substr(offset, 4);
    uint16_t unit = 0;
    return std::from_chars(digits.begin(), digits.end(), unit, 16).ptr - digits.begin() == 4 ? unit
                                                                                             : -1;
  }

  // Half a surrogate pair has no UTF-8, and stays as it is written. Python's layer names do too.
  void append_code_point(std::string& text) {
    int32_t code = code_unit(0);
    require(code >= 0);
    if (code >> 10 == 0x36 && rest_.substr(4, 2) == "\\u" && code_unit(6) >> 10 == 0x37) {
      code = 0x10000 + ((code & 0x3FF) << 10) + (code_unit(6) & 0x3FF);
      rest_.remove_prefix(6);
    }
    if (code >> 11 == 0x1B) {
      text.append("\\u").append(rest_.substr(0, 4));
    } else {
      int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);  // bytes after the first
      text += static_cast<char>("\x00\xC0\xE0\xF0"[more] | code >> 6 * more);
      while (more--) text += static_cast<char>(0x80 | (code >> 6 * more & 0x3F));
    }
    rest_.remove_prefix(4);
  }

  std::string rest_of_string() {
    std::string text;
    for (char c; (c = next_character()) != '"';) {
      if (c != '\\') {
        text += c;
      } else if ((c = next_character()) == 'u') {
        append_code_point(text);
      } else {
        const size_t escape = std::string_view("\"\\/bfnrt").find(c);
        require(escape != std::string_view::npos);
        text += "\"\\/\b\f\n\r\t"[escape];
      }
    }
    return text;
  }

  JsonValue value(int depth) {
    using enum JsonValue::Type;
    require(depth < kDeepestNesting, "it is nested deeper than the limit of 64");
    require(++values_ <= kMostJsonValues, "it has more values than the limit of 2^25");
    JsonValue read;
    if (const bool object = take("{"); object || take("[")) {
      read.type = object ? Object : Array;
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
      read.type = Text;
      read.text = rest_of_string();
    } else if ((read.is_true = take("true")) || take("false")) {
      read.type = Boolean;
    } else if (!take("null")) {
      read.type = Numeric;
      const auto [end, error] =
          std::from_chars(rest_.data(), rest_.data() + rest_.size(), read.number.emplace());
      require(error == std::errc() && std::isfinite(*read.number));
      rest_.remove_prefix(end - rest_.data());
    }
    return read;
  }

  std::string_view rest_;
  size_t size_, values_ = 0;
};

}  // namespace

JsonValue JsonValue::parse(std::string_view text) { return JsonReader(text).document(); }

const JsonValue& JsonValue::at(std::string_view key) const {
  const JsonValue* found = find(key);
  return found ? *found : throw std::invalid_argument("`" + std::string(key) + "` is missing");
}

const JsonValue* JsonValue::find(std::string_view key) const {
  for (size_t i = keys.size(); i-- > 0;) {
    if (keys[i] == key) return &items[i];
  }
  return nullptr;
}

}  // namespace convscope
