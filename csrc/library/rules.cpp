#include "library/rules.h"

#include <cudnn.h>

#include <cstdio>
#include <system_error>

#include "library/ending.h"
#include "picks/file.h"

namespace convscope {

std::string read_small_file(const std::string& path) {
  const auto fail = [&] {
    throw std::runtime_error("Cannot read " + path + ": " + std::generic_category().message(errno) +
                             ".");
  };
  const auto close = [](FILE* open) { std::fclose(open); };
  const std::unique_ptr<FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail();
  std::string text;
  char part[4096];
  while (const size_t count = std::fread(part, 1, sizeof part, file.get())) {
    if (text.append(part, count).size() > JsonValue::kMostBytes) {
      throw std::runtime_error(path + " is larger than the limit of 256 MiB.");
    }
  }
  if (std::ferror(file.get())) fail();
  return text;
}

std::shared_ptr<PickTable> read_picks_file(const std::string& path) {
  const auto [table, error] = read_picks(read_small_file(path), cudnnGetVersion());
  if (!table) throw std::runtime_error(path + " cannot be applied: " + error + ".");
  return table;
}

std::shared_ptr<Rule> rule_that_applies(std::shared_ptr<const PickTable> picks, bool nearby,
                                        bool fallback) {
  Apply apply;
  apply.nearby = nearby;
  apply.use(std::move(picks));
  return std::make_shared<Rule>(Scope(), std::move(apply), fallback);
}

Json rule_to_json(const Rule& rule) {
  const auto* force = std::get_if<Force>(&rule.action);
  const auto* ban = std::get_if<Ban>(&rule.action);
  const auto* apply = std::get_if<Apply>(&rule.action);
  std::vector<Json> selectors, problems;
  if (force) selectors.push_back(force->selector.text);
  if (ban) {
    for (const Selector& selector : ban->selectors) selectors.push_back(selector.text);
  }
  for (const Problem& problem : rule.scope.problems) problems.push_back(problem.to_json());
  const auto& passes = rule.scope.passes;
  return Json::object({{"action", force ? "force" : (ban ? "ban" : "apply")},
                       {"selectors", selectors},
                       {"check", force && force->check},
                       {"max_workspace", ban ? ban->max_workspace : std::nullopt},
                       {"nearby", apply && apply->nearby},
                       {"problems", problems},
                       {"passes", std::vector<Json>(passes.begin(), passes.end())},
                       {"fallback", rule.fallback}});
}

std::shared_ptr<Rule> rule_from_json(const JsonValue& data, const std::string& picks_file) {
  const bool fallback = data.at("fallback").is_true;
  if (data.at("action").text == "apply") {
    const auto picks = read_picks_file(picks_file);
    if (!picks->why_unusable.empty()) {
      if (!fallback) throw std::runtime_error(picks->why_unusable);
      say_on_stderr(picks->why_unusable);
    }
    return rule_that_applies(picks, data.at("nearby").is_true, fallback);
  }
  Scope scope;
  for (const JsonValue& problem : data.at("problems").items) {
    scope.problems.insert(scope_key(read_problem(problem)));
  }
  for (size_t i = 0; i < scope.passes.size(); ++i) {
    scope.passes[i] = data.at("passes").items.at(i).is_true;
  }
  std::vector<Selector> selectors;
  for (const JsonValue& selector : data.at("selectors").items) {
    selectors.push_back(Selector::parse(selector.text.value()));
  }
  if (data.at("action").text == "force") {
    return std::make_shared<Rule>(scope, Force{selectors.at(0), data.at("check").is_true},
                                  fallback);
  }
  Ban ban{selectors, {}};
  // Any limit past this one is no limit, and would not survive the conversion.
  if (const auto bytes = data.at("max_workspace").number) {
    ban.max_workspace = static_cast<int64_t>(std::min(*bytes, 0x1p62));
  }
  return std::make_shared<Rule>(scope, ban, fallback);
}

}  // namespace convscope
