#include "record/recorder.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include "aten/call.h"
#include "aten/device.h"
#include "aten/process.h"

namespace convscope {
namespace {

std::string printable(std::string text) {
  for (char& c : text) {
    if (static_cast<unsigned char>(c) < 0x20 || c == 0x7f) c = '?';
  }
  return text;
}

// A plan that PyTorch picks and then takes from its cache is one pick, and so one row.
char way_of_choosing(const Outcome& outcome) {
  return static_cast<char>(std::max(outcome.chosen, Chosen::Cached));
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

size_t Recorder::look_up_row(const Call& call, const Outcome& outcome, const Occasion& occasion) {
  const Layer* layer = occasion.layer;
  const std::string* name = name_in(options.names, layer);
  const bool in_given_model = name && !options.names.empty();
  if (!name) name = name_in({}, layer);
  const std::string_view model = layer && !in_given_model ? layer->model : std::string_view();
  const bool compiled = layer && layer->compiled;

  std::string& key = key_.assign(call.problem.bytes());
  key += {static_cast<char>(call.device),
          compiled,
          name != nullptr,
          way_of_choosing(outcome),
          call.switches.cudnn_enabled,
          static_cast<char>(call.switches.depthwise_kernel)};
  for (std::string_view part :
       {name ? *name : std::string_view(), model, {outcome.backend}, {outcome.algorithm}}) {
    key.append(part).push_back('\0');
  }
  for (int64_t size : outcome.borrowed_from) key.append(std::to_string(size)).push_back(' ');
  const auto [slot, is_new] = index_.try_emplace(key, rows_.size());
  if (is_new) {
    rows_.push_back({.layer = name ? std::optional(*name) : std::nullopt,
                     .model = std::string(model),
                     .compiled = compiled,
                     .problem = call.problem,
                     .device = call.device,
                     .switches = call.switches,
                     .outcome = outcome,
                     .copied = call.copied,
                     .first_step = steps_});
  }
  return slot->second;
}

Recorder::Row& Recorder::row_for(const Call& call, const Outcome& outcome,
                                 const Occasion& occasion) {
  const std::array<Serial, 3> key = {call.serial, occasion.layer ? occasion.layer->serial : 0,
                                     outcome.plan};
  if (!call.serial || !outcome.plan) return rows_[look_up_row(call, outcome, occasion)];
  uint64_t hash = 0;
  for (Serial part : key) hash = (hash + part) * 0x9E3779B97F4A7C15;
  Shortcut& shortcut = shortcuts_[hash >> (64 - kShortcutBits)];
  if (shortcut.key != key) shortcut = {key, look_up_row(call, outcome, occasion)};
  return rows_[shortcut.row];
}

const Recorder::Row* Recorder::tally(const Call& call, const Outcome& outcome,
                                     const Occasion& occasion) {
  if (out_of_steps_ || (options.seconds && elapsed_seconds() > *options.seconds)) return nullptr;
  const int64_t step = step_counter_.observe(occasion.clue);
  out_of_steps_ = options.steps && step > *options.steps;
  if (out_of_steps_) return nullptr;
  if (std::exchange(steps_, step) == 0) start_ = std::chrono::steady_clock::now();

  Row& row = row_for(call, outcome, occasion);
  const bool is_new = row.calls == 0;
  if (!is_new && !outcome.trials.empty()) {
    // Each thread has its own plan cache, and so tunes again.
    row.outcome.tuning_seconds += outcome.tuning_seconds;
    if (row.outcome.trials.empty()) row.outcome.trials = outcome.trials;
  }
  if (!is_new && outcome.planning_seconds > 0) {
    row.outcome.planning_seconds += outcome.planning_seconds;
  }
  ++row.calls;
  row.benchmark_calls += occasion.benchmark;
  row.captured_calls += occasion.captured;
  return &row;
}

std::string Recorder::line_to_follow(const Row& row, const Outcome& outcome) const {
  if (!options.follow_calls && !(options.follow_picks && row.calls == 1)) return "";
  return printable(
      "convscope: step " + std::to_string(steps_) + "  " +
      (row.layer && !row.layer->empty() ? *row.layer + "  " : "") + row.problem.describe() +
      " -> " + (outcome.algorithm.empty() ? outcome.backend : outcome.algorithm) +
      (outcome.chosen == Chosen::Unknown ? "" : c10::str(" (", name_of(outcome.chosen), ")")));
}

std::optional<Tallied> Recorder::add(const Call& call, const Outcome& outcome,
                                     const Occasion& occasion) {
  std::unique_lock lock(state_mutex());
  const Row* row = tally(call, outcome, occasion);
  if (!row) return std::nullopt;
  const Tallied place{static_cast<size_t>(row - rows_.data()), steps_};
  const std::string line = line_to_follow(*row, outcome);
  lock.unlock();
  // If the job has closed stderr, a file that Python has since opened in its place is
  // close-on-exec.
  if (!line.empty() && fcntl(STDERR_FILENO, F_GETFD) == 0)
    std::fprintf(stderr, "%s\n", line.c_str());
  return place;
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

  std::vector<Checker::RowJson> checks(copy.rows_.size());
  if (options.checker) checks = options.checker->to_json(copy.rows_.size());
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
                      {"chosen", Json::or_null(name_of(outcome.chosen))},
                      {"reason", Json::or_null(outcome.reason)},
                      {"borrowed_from", outcome.borrowed_from},
                      {"trials", trials_json(outcome.trials)},
                      {"tuning_seconds", outcome.tuning_seconds},
                      {"planning_seconds", outcome.planning_seconds},
                      {"cudnn_json", Json::or_null(outcome.cudnn_json)},
                      {"copied", role_names(row.copied)},
                      {"calls", row.calls},
                      {"benchmark_calls", row.benchmark_calls},
                      {"captured_calls", row.captured_calls},
                      {"first_step", row.first_step},
                      {"cudnn_enabled", row.switches.cudnn_enabled},
                      {"depthwise_kernel", name_of(row.switches.depthwise_kernel)},
                      {"check", checks[rows.size()].check},
                      {"unchecked", checks[rows.size()].unchecked}}));
  }
  for (const auto& [reason, count] : copy.skipped_)
    skipped.push_back(std::vector<Json>{reason, count});
  return Json::object({{"convolutions", rows}, {"skipped", skipped}, {"steps", copy.steps_}});
}

}  // namespace convscope
