#include "picks/file.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <locale>
#include <sstream>

#include "core/json_reader.h"

namespace convscope {
namespace {

using enum JsonValue::Type;

constexpr double kNewestFormat = 1, kLargestSize = 0x1p40;

void insist(bool holds, const std::string& complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

// Of type Null if it is left out.
const JsonValue& json_field(const JsonValue& object, const std::string& key, JsonValue::Type type,
                            bool is_required = false) {
  static const JsonValue& absent = *new JsonValue;
  const JsonValue* value = object.find(key);
  if (value && value->type == type) return *value;
  insist(!value || value->type == Null, "`" + key + "` has the wrong type");
  insist(!is_required, "`" + key + "` is missing");
  return absent;
}

int64_t whole_number(const JsonValue& value, const std::string& key) {
  const double number = value.number.value_or(-1);
  insist(number >= 0 && number <= kLargestSize && number == std::floor(number),
         "`" + key + "` takes whole numbers from 0 to 2^40");
  return static_cast<int64_t>(number);
}

// As a state_dict has it. Older files have the wrappers that named_modules shows.
std::string without_wrappers(const std::string& layer) {
  std::istringstream parts(layer + '.');
  std::string name;
  for (std::string part; std::getline(parts, part, '.');) {
    if (part != "_fsdp_wrapped_module" && part != "_checkpoint_wrapped_module") name += part + '.';
  }
  return name.substr(0, name.size() - 1);
}

// A file may have been edited, and Python takes an id in any case and with spaces around it.
Selector edited_selector(std::string text, bool exact) {
  text.erase(text.find_last_not_of(" \t\r\n") + 1).erase(0, text.find_first_not_of(" \t\r\n"));
  constexpr std::string_view kLegacy = "legacy:";
  bool is_legacy = false;
  for (size_t i = 0; i < text.size(); ++i) {
    is_legacy |= std::string_view(text).substr(0, i).ends_with(kLegacy);
    const std::locale& plain = std::locale::classic();
    text[i] = is_legacy ? std::toupper(text[i], plain) : std::tolower(text[i], plain);
  }
  return Selector::parse(text, exact);
}

Pick saved_pick(const JsonValue& data) {
  Pick pick;
  pick.problem = read_problem(json_field(data, "problem", Object, true));
  // python/convscope/picks/provenance.py writes it: "frozen", or "tune effort=high cudnn-only".
  const std::string source = json_field(data, "source", Text).text.value_or("") + ' ';
  const bool was_tuned = source.starts_with("tune ") && source.find(" effort=") != source.npos;
  constexpr std::string_view kCap = " max-workspace=";
  if (const size_t cap = source.find(kCap); was_tuned && cap != source.npos) {
    std::from_chars(&source[cap + kCap.size()], &source.back(),
                    pick.max_workspace.emplace(INT64_MAX));
  }
  pick.may_spread_nan = was_tuned && source.find(" allow-nan-spread ") != source.npos;
  // Files from before `exact` hold an id wherever convscope made the pick.
  const JsonValue& said = json_field(data, "exact", Boolean);
  const bool exact = said.type == Boolean ? said.is_true : was_tuned || source == "frozen ";
  pick.selector = edited_selector(*json_field(data, "algorithm", Text, true).text, exact);
  insist(!pick.selector.is_heuristic(), "`algorithm` is empty");
  if (const auto text = json_field(data, "stand_in", Text).text.value_or(""); !text.empty()) {
    pick.any_size = edited_selector(text, exact);
  }
  if (const auto& layer = json_field(data, "layer", Text).text)
    pick.layer = without_wrappers(*layer);
  pick.heuristic = json_field(data, "heuristic", Text).text.value_or("");
  pick.time_us = json_field(data, "time_us", Numeric).number.value_or(0);
  pick.heuristic_us = json_field(data, "heuristic_us", Numeric).number.value_or(0);
  pick.any_batch = json_field(data, "batches", Array).type == Array;
  for (const JsonValue& size : json_field(data, "sizes", Array).items) {
    insist(std::ssize(size.items) == pick.problem.rank + 2, "`sizes` has one of another rank");
    std::ranges::transform(size.items, pick.sizes.emplace_back(pick.problem.input).begin(),
                           [](const JsonValue& n) { return whole_number(n, "sizes"); });
  }
  return pick;
}

std::string cudnn_text(int64_t version) {
  return "cuDNN " + std::to_string(version / 10000) + '.' + std::to_string(version / 100 % 100) +
         '.' + std::to_string(version % 100);
}

}  // namespace

Problem read_problem(const JsonValue& data) {
  std::map<std::string, std::string> fields;
  for (size_t i = 0; i < data.keys.size(); ++i) {
    const std::string& key = data.keys[i];
    const JsonValue& value = data.items[i];
    if (value.type == Null || key == "name" || key == "note") continue;
    std::string& text = fields[key] = value.text.value_or("");
    if (value.type == Boolean) text = value.is_true ? "true" : "false";
    if (value.type == Numeric) text = std::to_string(whole_number(value, key));
    for (const JsonValue& item : value.items) {
      text += (text.empty() ? "" : ",") + std::to_string(whole_number(item, key));
    }
  }
  if (const auto pair = fields.extract("alignments")) fields["alignment"] = pair.mapped();
  const Problem problem = Problem::parse(fields);
  insist(std::ranges::min(problem.weight) > 0, "`weight` is empty");
  return problem;
}

TableOrError read_picks(std::string_view text, int64_t cudnn) {
  std::map<std::string, std::vector<Pick>> by_device;
  std::string made_for, place;
  bool has_picks = false;
  try {
    const JsonValue file = JsonValue::parse(text);
    insist(json_field(file, "kind", Text).text == "picks", "it is not a picks file");
    const int64_t format = whole_number(json_field(file, "format", Numeric), "format");
    insist(format > 0, "it has no valid format number");
    insist(format <= kNewestFormat, "its format is newer than this convscope");
    for (const JsonValue& section : json_field(file, "environments", Array).items) {
      const std::string& gpu = *json_field(section, "gpu", Text, true).text;
      const int64_t version = whole_number(json_field(section, "cudnn", Numeric), "cudnn");
      const auto& rows = json_field(section, "picks", Array).items;
      has_picks |= !rows.empty();
      made_for += (made_for.empty() ? "" : "; ") + (gpu == "cpu" ? "the CPU" : gpu) + ", " +
                  cudnn_text(version);
      if (version != cudnn) continue;
      std::vector<Pick>& picks = by_device[gpu];
      for (size_t i = 0; i < rows.size(); ++i) {
        place = "pick " + std::to_string(i + 1) + " for " + gpu + ": ";
        picks.push_back(saved_pick(rows[i]));
      }
      place.clear();
    }
  } catch (const std::exception& error) {
    return {nullptr, place + error.what()};
  }
  const auto table = std::make_shared<PickTable>();
  for (auto& [gpu, picks] : by_device) {
    for (const Pick& pick : picks) table->names_layers |= pick.layer.has_value();
    table->devices.try_emplace(gpu, std::move(picks));
  }
  if (!has_picks) {
    table->why_unusable =
        "There are no picks here, so none is applied. `convscope tune` makes them.";
  } else if (by_device.empty()) {
    table->why_unusable = "These picks are for " + made_for + ", and this is " + cudnn_text(cudnn) +
                          ", so none is applied. Tune again here.";
  }
  return {table, ""};
}

}  // namespace convscope
