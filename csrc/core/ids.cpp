#include "core/ids.h"

#include <algorithm>
#include <charconv>

#include "core/errors.h"

namespace convscope {
namespace {

// Each of these takes something off the front of `rest`, and returns false if it is not there.

bool take_word(std::string_view& rest, std::string_view word) {
  if (!rest.starts_with(word)) return false;
  rest.remove_prefix(word.size());
  return true;
}

bool take_number(std::string_view& rest, std::integral auto& value) {
  const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
  rest.remove_prefix(end - rest.data());
  return error == std::errc();
}

bool take_name(std::string_view& rest, const char* ends, std::string& name) {
  name = rest.substr(0, rest.find_first_of(ends));
  rest.remove_prefix(name.size());
  return !name.empty();
}

bool take_engine(std::string_view& rest, EngineChoice& choice) {
  if (!take_number(rest, choice.engine) || choice.engine < 0) return false;
  while (take_word(rest, "_k")) {
    int64_t type = 0, value = 0;
    if (!take_number(rest, type) || type < 0 || !take_word(rest, "=") ||
        !take_number(rest, value) || !choice.knobs.emplace(type, value).second) {
      return false;
    }
  }
  return true;
}

bool take_route(std::string_view& rest, RouteChoice& choice) {
  if (!take_name(rest, ":=/", choice.name)) return false;
  while (take_word(rest, ":")) {
    std::string name;
    int value = 0;
    if (!take_name(rest, ":=/", name) || !take_word(rest, "=") || !take_number(rest, value) ||
        value < 0 || !choice.parameters.emplace(name, value).second) {
      return false;
    }
  }
  return true;
}

bool take_selector(std::string_view& rest, Selector& selector) {
  AlgorithmId& id = selector.pattern;
  while (take_word(rest, "route:")) {
    if (!take_route(rest, id.routes.emplace_back())) return false;
    if (!take_word(rest, "/")) return true;
  }
  if (take_word(rest, "eng")) {
    id.kind = AlgorithmId::Kind::Engine;
    return take_engine(rest, id.choice);
  }
  if (take_word(rest, "legacy:")) {
    id.kind = AlgorithmId::Kind::Legacy;
    return take_name(rest, "+", id.legacy_name) &&
           (!take_word(rest, "+") || take_name(rest, "+", id.legacy_math));
  }
  if (take_word(rest, "native")) {
    id.kind = AlgorithmId::Kind::Native;
    return true;
  }
  std::string name;
  if (!take_name(rest, "/", name)) return false;
  selector.is_tf32 = name == "tf32";
  selector.family = selector.is_tf32 ? kTensorCore : note_named(name);
  return selector.family;
}

}  // namespace

AlgorithmId AlgorithmId::native() { return {{}, Kind::Native, {}, "", ""}; }

AlgorithmId AlgorithmId::of_engine(EngineChoice choice) {
  return {{}, Kind::Engine, std::move(choice), "", ""};
}

AlgorithmId AlgorithmId::of_legacy(std::string name, std::string math) {
  return {{}, Kind::Legacy, {}, std::move(name), std::move(math)};
}

AlgorithmId AlgorithmId::inside(const RouteChoice& route) const {
  AlgorithmId id = *this;
  id.routes.insert(id.routes.begin(), route);
  return id;
}

std::string AlgorithmId::text() const {
  std::string text;
  for (const RouteChoice& route : routes) {
    text += "route:" + route.name;
    for (const auto& [name, value] : route.parameters)
      text += ':' + name + '=' + std::to_string(value);
    text += '/';
  }
  switch (kind) {
    case Kind::None:
      return text.substr(0, text.size() - 1);
    case Kind::Native:
      return text + "native";
    case Kind::Legacy:
      return text + "legacy:" + legacy_name + (legacy_math.empty() ? "" : "+" + legacy_math);
    case Kind::Engine:
      break;
  }
  text += "eng" + std::to_string(choice.engine);
  for (const auto& [type, value] : choice.knobs) {
    text += "_k" + std::to_string(type) + "=" + std::to_string(value);
  }
  return text;
}

Selector Selector::parse(const std::string& text, bool exact) {
  Selector selector{{}, 0, false, exact, text};
  std::string_view rest = text;
  if (!text.empty() && !(take_selector(rest, selector) && rest.empty())) {
    throw Refused("'" + text + "' is not an algorithm id");
  }
  return selector;
}

Selector Selector::inner() const {
  const size_t slash = text.find('/');
  Selector rest = parse(slash == std::string::npos ? "" : text.substr(slash + 1), exact);
  rest.at_once = at_once;
  return rest;
}

bool Selector::selects(const AlgorithmId& id, Notes notes) const {
  AlgorithmId known = id;  // without what the pattern leaves open
  if (id.routes.size() < pattern.routes.size()) return false;
  for (size_t i = 0; i < pattern.routes.size(); ++i) {
    if (pattern.routes[i].parameters.empty()) known.routes[i].parameters.clear();
    if (known.routes[i] != pattern.routes[i]) return false;
  }
  if (family) return notes & family;
  if (!names_its_end()) return true;
  if (!exact && pattern.choice.knobs.empty()) known.choice.knobs.clear();
  if (!exact && pattern.legacy_math.empty()) known.legacy_math.clear();
  return known == pattern;
}

}  // namespace convscope
