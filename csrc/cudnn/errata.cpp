#include "cudnn/errata.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "core/json_reader.h"

namespace convscope {
namespace {

constexpr int kNewestKnownTorch = 216;
constexpr std::array<const char*, 3> kOperationTags = {"ConvFwd", "ConvBwdData", "ConvBwdFilter"};

JsonValue read_json_file(const std::string& file) {
  std::ostringstream text;
  if (!(text << std::ifstream(file).rdbuf())) throw std::invalid_argument("it cannot be read");
  return JsonValue::parse(text.str());
}

// PyTorch reads the bounds as unsigned, which makes the usual end of -1 no end at all.
double version_bound(const JsonValue& rule, const char* key, double missing) {
  const JsonValue* value = rule.find(key);
  if (!value || !value->number) return missing;
  return *value->number < 0 ? INFINITY : *value->number;
}

}  // namespace

Versions Versions::of_this_build() {
  return {CONVSCOPE_TORCH, CONVSCOPE_TORCH_CUDNN, static_cast<int64_t>(cudnnGetVersion())};
}

Errata::Errata(const Versions& versions, const std::string& file) : torch_(versions.torch) {
  const auto cudnn_within = [&](int64_t first, int64_t end) {
    return (versions.built_cudnn >= first && versions.built_cudnn < end) ||
           (versions.loaded_cudnn >= first && versions.loaded_cudnn < end);
  };
  // A file that can be read takes the place of the 3-D rules, and of no others. On a torch that has
  // no such rules, its author cannot have meant that.
  const bool has_file = !file.empty() && add_file(file, versions.built_cudnn);
  if (!has_file || versions.torch < 210) {
    rules_.push_back({Operation::BackwardData, 23, 3, 0, 210});
    if (cudnn_within(90800, 91500)) rules_.push_back({Operation::Forward, 23, 3, 0, 210});
  }
  if (cudnn_within(92300, INT64_MAX)) {
    rules_.push_back({Operation::Forward, 58, 0, 120, 214});
    rules_.push_back({Operation::BackwardData, 63, 0, 120, 214});
    rules_.push_back({Operation::BackwardFilter, 63, 0, 120, 214});
    if (cudnn_within(92301, 92400)) rules_.push_back({Operation::Forward, 5, 0, 0, 214});
  }
  if (versions.torch > kNewestKnownTorch) {
    doubts_.push_back("this torch is newer than " + std::to_string(kNewestKnownTorch / 100) + "." +
                      std::to_string(kNewestKnownTorch % 100) +
                      ", the last whose banned engines convscope knows. An engine that it has "
                      "banned since may be listed, picked or forced.");
  }
}

// Like PyTorch, this passes over a rule's shapes and any keys that it does not know.
bool Errata::add_file(const std::string& file, int64_t cudnn) {
  const std::string subject = "CUDNN_ERRATA_JSON_FILE (" + file + ")";
  JsonValue document;
  try {
    document = read_json_file(file);
    if (!document.find("rules")) throw std::invalid_argument("it has no \"rules\"");
  } catch (const std::invalid_argument& error) {
    doubts_.push_back(subject + " is not used, because " + error.what() +
                      ". PyTorch's built-in bans still hold.");
    return false;
  }
  for (const JsonValue& rule : document.find("rules")->items) {
    const JsonValue *operation = rule.find("operation"), *engine = rule.find("engine");
    if (!operation || !operation->text || !engine || !engine->number ||
        !(std::abs(*engine->number) < INT32_MAX)) {
      doubts_.push_back(subject + " has a rule with no operation or no engine number.");
      continue;
    }
    const auto tag = std::ranges::find(kOperationTags, *operation->text);
    if (tag == kOperationTags.end() || cudnn < version_bound(rule, "cudnn_version_start", 0) ||
        cudnn >= version_bound(rule, "cudnn_version_end", INFINITY)) {
      continue;
    }
    Rule& added = rules_.emplace_back(Rule{static_cast<Operation>(tag - kOperationTags.begin()),
                                           static_cast<int64_t>(*engine->number)});
    if (const JsonValue* knobs = rule.find("knob")) {
      if (knobs->text) added.knobs.push_back(*knobs->text);
      for (const JsonValue& knob : knobs->items) added.knobs.push_back(knob.text.value_or(""));
    }
  }
  return true;
}

bool Errata::Rule::covers(const Problem& problem, int gpu, const EngineChoice& choice) const {
  const auto has_knob = [&](const std::string& knob) {
    return AlgorithmId::of_engine(choice).text().find(knob) != std::string::npos;
  };
  return engine == choice.engine && operation == operation_of(problem) &&
         (!rank || rank == problem.rank) && (!architecture || architecture == gpu) &&
         std::ranges::all_of(knobs, has_knob);
}

bool Errata::bans(const Problem& problem, int architecture, const EngineChoice& choice) const {
  return std::ranges::any_of(
      rules_, [&](const Rule& rule) { return rule.covers(problem, architecture, choice); });
}

bool Errata::this_torch_bans(const Problem& problem, int architecture,
                             const EngineChoice& choice) const {
  return std::ranges::any_of(rules_, [&](const Rule& rule) {
    return rule.first_torch <= torch_ && rule.covers(problem, architecture, choice);
  });
}

}  // namespace convscope
