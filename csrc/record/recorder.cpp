#include "record/recorder.h"

#include <cstdio>

#include "aten/device.h"
#include "seam/blocks.h"

namespace convscope {
namespace {

std::string printable(std::string text) {
  for (char& c : text) {
    if (static_cast<unsigned char>(c) < 0x20 || c == 0x7f) c = '?';
  }
  return text;
}

// A plan that PyTorch picks and then takes from its cache is one pick, and so one row.
std::string_view way_of_choosing(const Outcome& outcome) {
  const std::string& how = outcome.chosen;
  return how == "heuristic" || how == "autotuned" || how == "cached" ? std::string_view() : how;
}

std::vector<std::string> role_names(const std::array<bool, 3>& included) {
  std::vector<std::string> names;
  for (Role role : kRoles) {
    if (included[role]) names.push_back(name_of(role));
  }
  return names;
}

Json trials_json(const std::vector<Trial>& trials) {
  std::vector<Json> items;
  for (const Trial& trial : trials) {
    items.push_back(Json::object({{"algorithm", trial.algorithm},
                                  {"workspace", trial.workspace_bytes},
                                  {"pytorch_us", trial.microseconds},
                                  {"failed", trial.failed}}));
  }
  return items;
}

}  // namespace

double Recorder::elapsed_seconds() const {
  if (steps_ == 0) return 0;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

size_t Recorder::look_up_row(const Event& event) {
  const Layer* layer = event.layer;
  const Outcome& outcome = event.outcome;
  const std::string* name = name_in(options.names, layer);
  const bool in_given_model = name && !options.names.empty();
  if (!name) name = name_in({}, layer);
  const std::string_view model = layer && !in_given_model ? layer->model : std::string_view();
  const bool compiled = layer && layer->compiled;

  std::string& key = key_.assign(event.problem.bytes());
  key += {static_cast<char>(event.device), compiled, name != nullptr};
  for (std::string_view part : {name ? *name : std::string_view(),
                                model,
                                {outcome.backend},
                                {outcome.algorithm},
                                way_of_choosing(outcome)}) {
    key.append(part).push_back('\0');
  }
  const auto [slot, is_new] = index_.try_emplace(key, rows_.size());
  if (is_new) {
    rows_.push_back({name ? std::optional(*name) : std::nullopt, std::string(model), compiled,
                     event.problem, event.device, outcome, event.copied, steps_});
  }
  return slot->second;
}

Recorder::Row& Recorder::row_for(const Event& event) {
  const std::array<Serial, 3> key = {event.call, event.layer ? event.layer->serial : 0,
                                     event.outcome.plan};
  if (!event.call || !event.outcome.plan) return rows_[look_up_row(event)];
  uint64_t hash = 0;
  for (Serial part : key) hash = (hash + part) * 0x9E3779B97F4A7C15;
  Shortcut& shortcut = shortcuts_[hash >> (64 - kShortcutBits)];
  if (shortcut.key != key) shortcut = {key, look_up_row(event)};
  return rows_[shortcut.row];
}

std::string Recorder::tally(const Event& event) {
  if (out_of_steps_ || (options.seconds && elapsed_seconds() > *options.seconds)) return "";
  const int64_t step = step_counter_.observe(event.clue);
  out_of_steps_ = options.steps && step > *options.steps;
  if (out_of_steps_) return "";
  if (std::exchange(steps_, step) == 0) start_ = std::chrono::steady_clock::now();

  const Outcome& outcome = event.outcome;
  Row& row = row_for(event);
  const bool is_new = row.calls == 0;
  if (!is_new && !outcome.trials.empty()) {
    // Each thread has its own plan cache, and so tunes again.
    row.outcome.tuning_seconds += outcome.tuning_seconds;
    if (row.outcome.trials.empty()) row.outcome.trials = outcome.trials;
  }
  ++row.calls;
  row.benchmark_calls += event.benchmark;
  row.captured_calls += event.captured;

  if (!options.follow_calls && !(options.follow_picks && is_new)) return "";
  return printable("convscope: step " + std::to_string(steps_) + "  " +
                   (row.layer && !row.layer->empty() ? *row.layer + "  " : "") +
                   event.problem.describe() + " -> " +
                   (outcome.algorithm.empty() ? outcome.backend : outcome.algorithm) +
                   (outcome.chosen.empty() ? "" : " (" + outcome.chosen + ")"));
}

void Recorder::add(const Event& event) {
  std::unique_lock lock(state_mutex());
  const std::string line = tally(event);
  lock.unlock();
  if (!line.empty()) std::fprintf(stderr, "%s\n", line.c_str());
}

void Recorder::count_skipped(const std::string& reason) {
  const std::lock_guard lock(state_mutex());
  ++skipped_[reason];
}

bool Recorder::finished() const {
  const std::lock_guard lock(state_mutex());
  return out_of_steps_ || (options.seconds && elapsed_seconds() > *options.seconds);
}

size_t Recorder::row_count() const {
  const std::lock_guard lock(state_mutex());
  return rows_.size();
}

Json Recorder::to_json() const {
  std::unique_lock lock(state_mutex());
  const Recorder copy = *this;
  lock.unlock();

  std::vector<Json> rows, skipped;
  for (const Row& row : copy.rows_) {
    const Outcome& outcome = row.outcome;
    rows.push_back(
        Json::object({{"layer", row.layer},
                      {"model", Json::or_null(row.model)},
                      {"compiled", row.compiled},
                      {"problem", row.problem.to_json()},
                      {"device", row.device < 0 ? "cpu" : "cuda:" + std::to_string(row.device)},
                      {"device_name", device_name(row.device)},
                      {"backend", outcome.backend},
                      {"algorithm", Json::or_null(outcome.algorithm)},
                      {"notes", note_names(outcome.notes)},
                      {"workspace", outcome.workspace_bytes},
                      {"chosen", Json::or_null(outcome.chosen)},
                      {"reason", Json::or_null(outcome.reason)},
                      {"trials", trials_json(outcome.trials)},
                      {"tuning_seconds", outcome.tuning_seconds},
                      {"cudnn_json", Json::or_null(outcome.cudnn_json)},
                      {"copied", role_names(row.copied)},
                      {"calls", row.calls},
                      {"benchmark_calls", row.benchmark_calls},
                      {"captured_calls", row.captured_calls},
                      {"first_step", row.first_step}}));
  }
  for (const auto& [reason, count] : copy.skipped_)
    skipped.push_back(std::vector<Json>{reason, count});
  return Json::object({{"convolutions", rows}, {"skipped", skipped}, {"steps", copy.steps_}});
}

}  // namespace convscope
