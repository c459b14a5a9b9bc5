#include "record/recorder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdio>

#include "aten/call.h"
#include "aten/device.h"
#include "aten/process.h"

namespace convscope {
namespace {

// A job of changing sizes would add rows for ever. As they fill up, a new row must be ever more
// telling: any, one of another algorithm or order of size, a layer's first, a wrong result.
constexpr size_t kRoomForAny = 20'000, kRoomForUnlike = 30'000, kRoomForLayers = 50'000,
                 kRoomForWrong = 51'000;
// A row weighs one, and one more for each such run of text, so that the file stays readable too.
constexpr size_t kBytesOfRow = 1000, kBytesOfTrial = 120;
constexpr size_t kMostShortcuts = 8192;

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

// The layer's name, or null, and its model's class unless the model was given.
std::pair<const std::string*, std::string_view> site_of(const ModelNames& names,
                                                        const Layer* layer) {
  const std::string* name = name_in(names, layer);
  if (!layer || (name && !names.empty())) return {name, {}};
  return {name_in({}, layer), layer->model};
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

Recorder::Row Recorder::new_row(const Call& call, const Outcome& outcome,
                                const CallFacts& facts) const {
  const auto [name, model] = site_of(options.names, facts.layer);
  return {.layer = name ? std::optional(*name) : std::nullopt,
          .model = std::string(model),
          .compiled = facts.layer && facts.layer->compiled,
          .problem = call.problem,
          .device = call.device,
          .switches = call.switches,
          .outcome = outcome,
          .copied = call.copied,
          .first_step = steps_};
}

const std::string& Recorder::key_for(const Call& call, const Outcome& outcome,
                                     const CallFacts& facts) {
  const auto [name, model] = site_of(options.names, facts.layer);
  std::string& key = key_.assign(call.problem.bytes());
  key += {static_cast<char>(call.device),
          facts.layer && facts.layer->compiled,
          name != nullptr,
          way_of_choosing(outcome),
          call.switches.cudnn_enabled,
          static_cast<char>(call.switches.depthwise_kernel)};
  for (std::string_view part :
       {name ? *name : std::string_view(), model, {outcome.backend}, {outcome.algorithm}}) {
    key.append(part).push_back('\0');
  }
  for (int64_t size : outcome.borrowed_from) key.append(std::to_string(size)).push_back(' ');
  return key;
}

size_t Recorder::add_row(const std::string& key, Row row) {
  const size_t text = key.size() + row.outcome.reason.size() + row.outcome.cudnn_json.size();
  weight_ += 1 + (text + kBytesOfTrial * row.outcome.trials.size()) / kBytesOfRow;
  rows_.push_back(std::move(row));
  return index_[key] = rows_.size() - 1;
}

std::optional<size_t> Recorder::look_up_row(const Call& call, const Outcome& outcome,
                                            const CallFacts& facts) {
  const std::string& key = key_for(call, outcome, facts);
  if (const auto found = index_.find(key); found != index_.end()) return found->second;

  const auto [name, model] = site_of(options.names, facts.layer);
  Problem family = call.problem;
  family.input = {};
  if (name) family.weight = {}, family.groups = 0;  // which some layers derive from their input
  std::string kind = name ? *name : "";
  kind.append(model).append(family.bytes());
  const size_t layer = std::hash<std::string>()(kind);
  kind += std::bit_width(static_cast<uint64_t>(call.problem.elements(kInput)));
  kind += way_of_choosing(outcome) + outcome.backend + outcome.algorithm;
  const size_t alike = std::hash<std::string>()(kind);
  const size_t room = !kinds_.contains(layer)   ? kRoomForLayers
                      : !kinds_.contains(alike) ? kRoomForUnlike
                                                : kRoomForAny;
  if (weight_ >= room) return std::nullopt;
  kinds_.insert({layer, alike});
  return add_row(key, new_row(call, outcome, facts));
}

std::optional<size_t> Recorder::row_for(const Call& call, const Outcome& outcome,
                                        const CallFacts& facts) {
  if (!call.serial || !outcome.plan) return look_up_row(call, outcome, facts);
  const Shortcut shortcut{call.serial, facts.layer ? facts.layer->serial : 0, outcome.plan};
  if (const size_t* known = shortcuts_.find(shortcut)) {
    if (const size_t* next = shortcuts_.expected()) prefetch(&rows_[*next].counts);
    return *known;
  }
  const auto row = look_up_row(call, outcome, facts);
  if (shortcuts_.size() >= kMostShortcuts) shortcuts_.clear();
  if (row) shortcuts_[shortcut] = *row;
  return row;
}

bool Recorder::is_running(const CallFacts& facts) {
  if (out_of_steps_ || (options.seconds && elapsed_seconds() > *options.seconds)) return false;
  const int64_t step =
      facts.captured ? std::max<int64_t>(steps_, 1) : step_counter_.observe(facts.hint);
  out_of_steps_ = options.steps && step > *options.steps;
  if (out_of_steps_) return false;
  if (std::exchange(steps_, step) == 0) start_ = std::chrono::steady_clock::now();
  return true;
}

void Recorder::tally(Row& row, const Outcome& outcome, const CallFacts& facts) {
  const bool is_new = row.counts.calls == 0;
  if (!is_new && !outcome.trials.empty()) {
    // Each thread has its own plan cache, and so tunes again.
    row.outcome.tuning_seconds += outcome.tuning_seconds;
    if (row.outcome.trials.empty()) row.outcome.trials = outcome.trials;
  }
  if (!is_new && outcome.planning_seconds > 0) {
    row.outcome.planning_seconds += outcome.planning_seconds;
  }
  row.counts.captured_calls += facts.captured;
  row.counts.replayed_calls += facts.replayed;
  // A capture runs nothing. It stands for the replays to come, until one is seen.
  if (facts.captured && row.has_run) return;
  if (!facts.captured && !std::exchange(row.has_run, true))
    row.counts.calls = row.counts.benchmark_calls = 0;
  ++row.counts.calls;
  row.counts.benchmark_calls += facts.benchmark;
}

Tallied Recorder::leave_out(Row row, std::string key) {
  ++unlisted_calls_;
  // A call may get two verdicts, the second for its bias gradient.
  const auto list = [recorder = weak_from_this(), row = std::move(row), key = std::move(key),
                     is_counted =
                         std::make_shared<bool>()](bool is_wrong) -> std::optional<size_t> {
    const auto self = recorder.lock();
    if (!self) return std::nullopt;
    const auto found = self->index_.find(key);
    const bool is_new = found == self->index_.end();
    if (is_new && self->weight_ >= (is_wrong ? kRoomForWrong : kRoomForUnlike)) return std::nullopt;
    const size_t place = is_new ? self->add_row(key, row) : found->second;
    if (!std::exchange(*is_counted, true)) {
      --self->unlisted_calls_;
      self->rows_[place].counts.calls += !is_new;
    }
    return place;
  };
  return {0, steps_, list};
}

std::string Recorder::line_to_follow(const Row& row, const Outcome& outcome, bool is_new) const {
  if (!options.follow_calls && !(options.follow_picks && is_new)) return "";
  return printable(
      "convscope: step " + std::to_string(steps_) + "  " +
      (row.layer && !row.layer->empty() ? *row.layer + "  " : "") + row.problem.describe() +
      " -> " + (outcome.algorithm.empty() ? outcome.backend : outcome.algorithm) +
      (outcome.chosen == Chosen::Unknown ? "" : c10::str(" (", name_of(outcome.chosen), ")")));
}

std::optional<Tallied> Recorder::add(const Call& call, const Outcome& outcome,
                                     const CallFacts& facts) {
  std::unique_lock lock(state_mutex());
  if (!is_running(facts)) return std::nullopt;
  if (facts.layer && !facts.layer->why_unnamed.empty())
    why_unnamed_.insert(facts.layer->why_unnamed);
  Tallied place{0, steps_};
  const size_t rows_before = rows_.size();
  std::string line;
  if (const auto listed = row_for(call, outcome, facts)) {
    Row& row = rows_[place.row = *listed];
    line = line_to_follow(row, outcome, row.counts.calls == 0);
    tally(row, outcome, facts);
  } else {
    Row row = new_row(call, outcome, facts);
    line = line_to_follow(row, outcome, false);
    tally(row, outcome, facts);
    place = leave_out(std::move(row), key_for(call, outcome, facts));
  }
  const bool has_new_row = rows_.size() > rows_before;
  lock.unlock();
  if (has_new_row && options.after_new_row) options.after_new_row(call.device);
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

// Every convolution waits for the lock, so only the counts are taken at one moment, and the rest of
// each row is copied in a turn of its own.
Json Recorder::to_json() const {
  std::unique_lock lock(state_mutex());
  std::vector<Counts> counts(rows_.size());
  std::ranges::transform(rows_, counts.begin(), &Row::counts);
  const auto skipped_calls = skipped_;
  const std::vector<std::string> why_unnamed(why_unnamed_.begin(), why_unnamed_.end());
  const int64_t steps = steps_, unlisted_calls = unlisted_calls_;
  lock.unlock();

  std::vector<Checker::RowJson> checks(counts.size());
  if (options.checker) checks = options.checker->to_json(counts.size());
  std::vector<Json> rows, skipped;
  for (const Counts& counted : counts) {
    lock.lock();
    const Row row = rows_[rows.size()];
    lock.unlock();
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
                      {"calls", counted.calls},
                      {"benchmark_calls", counted.benchmark_calls},
                      {"captured_calls", counted.captured_calls},
                      {"replayed_calls", counted.replayed_calls},
                      {"first_step", row.first_step},
                      {"cudnn_enabled", row.switches.cudnn_enabled},
                      {"depthwise_kernel", name_of(row.switches.depthwise_kernel)},
                      {"check", checks[rows.size()].check},
                      {"unchecked", checks[rows.size()].unchecked},
                      {"fingerprints", checks[rows.size()].fingerprints}}));
  }
  for (const auto& [reason, count] : skipped_calls)
    skipped.push_back(std::vector<Json>{reason, count});
  return Json::object({{"convolutions", rows},
                       {"skipped", skipped},
                       {"why_unnamed", why_unnamed},
                       {"steps", steps},
                       {"unlisted_calls", unlisted_calls}});
}

}  // namespace convscope
