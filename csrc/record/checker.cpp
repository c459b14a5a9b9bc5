#include "record/checker.h"

#include "aten/process.h"

namespace convscope {
namespace {

// Rows take turns, so that each step pays for a few of them.
constexpr int64_t kCallsBetweenChecks = 50;
// Zero weights or gradients at the start of training should not count as a row's full check.
constexpr int64_t kMostVacuousChecks = 8;

}  // namespace

Checker::RowChecks& Checker::row_at(size_t place) {
  if (place >= rows_.size()) rows_.resize(place + 1);
  return rows_[place];
}

LiveCheck::Depth Checker::next_depth(size_t place) {
  RowChecks& row = row_at(place);
  const bool its_turn = (++row.calls + place) % kCallsBetweenChecks == 0;
  if (std::exchange(row.wants_full_check, false)) return LiveCheck::Depth::Full;
  // Or the count of wrong calls would be that of the checks.
  const bool was_wrong = row.tallies[static_cast<size_t>(Finding::Kind::Wrong)].count > 0;
  return its_turn || was_wrong ? LiveCheck::Depth::Light : LiveCheck::Depth::Scan;
}

std::optional<size_t> Checker::log_call(const Tallied& where, int threads) {
  const std::lock_guard lock(state_mutex());
  return log_.add(where.list ? std::nullopt : std::optional(where.row), where.step, threads);
}

void Checker::check(const Tallied& where, const CheckedCall& call, std::optional<size_t> logged) {
  collect();  // which frees their result buffers
  std::unique_lock lock(state_mutex());
  const LiveCheck::Depth depth = where.list ? LiveCheck::Depth::Light : next_depth(where.row);
  const int64_t order = ++order_;
  const bool waits = evidence_bytes_ && !evidence_;
  std::optional<FingerprintRequest> request;
  if (logged) {
    request = {log_.share(*logged, call.shared)};
    log_.note_strides(*logged, call.subject.layout);
  }
  lock.unlock();
  if (request && call.bias_gradient) {
    request->bias_gradient = call.bias_gradient->data[kWeight];
    request->bias_gradient_stride = call.bias_gradient->layout.strides[kWeight][0];
  }

  const auto start = [&](const Subject& subject, bool in_bias) {
    Pending pending{where, order, in_bias, in_bias ? std::nullopt : logged,
                    LiveCheck(subject, depth, order, call.place, in_bias ? std::nullopt : request)};
    if (waits && !in_bias) {
      call.place.synchronize();
      if (pending.live_check.conclude().kind == Finding::Kind::Wrong)
        keep_evidence(pending.where, call);
    }
    const std::lock_guard relock(state_mutex());
    pending_.push_back(std::move(pending));
  };
  start(call.subject, false);
  if (call.bias_gradient && depth != LiveCheck::Depth::Scan) start(*call.bias_gradient, true);
}

bool Checker::find_row(Tallied& where, Finding::Kind kind) {
  if (!where.list) return true;
  if (kind != Finding::Kind::Wrong && kind != Finding::Kind::Overflow) return false;
  const auto row = where.list(kind == Finding::Kind::Wrong);
  if (row) where = {*row, where.step};
  return row.has_value();
}

void Checker::keep_evidence(Tallied& where, const CheckedCall& call) {
  auto tensors = call.copy_operands(*evidence_bytes_);
  const std::lock_guard lock(state_mutex());
  if (evidence_ || !find_row(where, Finding::Kind::Wrong)) return;
  evidence_ = std::make_shared<WrongCall>(WrongCall{where.row, std::move(tensors)});
}

void Checker::excuse(const Tallied& where, const std::string& reason) {
  if (where.list) return;
  const std::lock_guard lock(state_mutex());
  RowChecks& row = row_at(where.row);
  row.excuse = reason;
  row.wants_full_check |= row.sampled == 0;
}

void Checker::take_in(Pending& pending) {
  if (pending.logged) log_.fill(*pending.logged, pending.live_check.fingerprints());
  const Finding finding = pending.live_check.conclude();
  if (pending.in_bias && finding.kind == Finding::Kind::Ok) return;
  if (!find_row(pending.where, finding.kind)) return;
  RowChecks& row = row_at(pending.where.row);
  if (!pending.in_bias) row.tf32 = std::max(row.tf32, finding.tf32);
  VerdictCount& tally = row.tallies[static_cast<size_t>(finding.kind)];
  if (std::exchange(tally.last_order, pending.order) == pending.order) return;
  if (!pending.in_bias && (finding.error || finding.kind != Finding::Kind::Ok)) ++row.sampled;
  if (finding.vacuous && ++row.vacuous_checks <= kMostVacuousChecks) row.wants_full_check = true;

  if (tally.count++ == 0 || pending.order < tally.order) {
    tally.step = pending.where.step;
    tally.order = pending.order;
    tally.first = finding;
    tally.in_bias = pending.in_bias;
    faults_ += finding.kind != Finding::Kind::Ok;
  } else if (finding.kind == Finding::Kind::Ok) {
    tally.first.error = std::max(tally.first.error, finding.error);
  }
}

size_t Checker::collect() {
  const std::lock_guard lock(state_mutex());
  for (; !pending_.empty() && pending_.front().live_check.is_ready(); pending_.pop_front()) {
    take_in(pending_.front());
  }
  return pending_.size();
}

int64_t Checker::faults() const {
  const std::lock_guard lock(state_mutex());
  return faults_;
}

std::shared_ptr<const WrongCall> Checker::evidence() const {
  const std::lock_guard lock(state_mutex());
  return evidence_;
}

Json Checker::check_json(const RowChecks& row, size_t kind, std::vector<Json> milder) {
  const VerdictCount& tally = row.tallies[kind];
  return Json::object({{"verdict", name_of(tally.first.kind)},
                       {"step", tally.step},
                       {"count", tally.count},
                       {"order", tally.order},
                       {"sampled", row.sampled},
                       {"error", tally.first.error},
                       {"detail", Json::or_null(tally.first.detail)},
                       {"non_finite", tally.first.non_finite},
                       {"in_bias_gradient", tally.in_bias},
                       {"milder", milder},
                       {"tf32", row.tf32}});
}

std::vector<Checker::RowJson> Checker::to_json(size_t count) const {
  std::unique_lock lock(state_mutex());
  const std::vector<FingerprintLog::Entry> entries = log_.entries();
  lock.unlock();
  const auto fingerprints = FingerprintLog::texts(entries, count);

  std::vector<RowJson> results;
  for (size_t place = 0; place < count; ++place) {
    lock.lock();  // for one row at a time, since every convolution waits for it
    const RowChecks row = place < rows_.size() ? rows_[place] : RowChecks();
    lock.unlock();
    RowJson& result =
        results.emplace_back(RowJson{{}, Json::or_null(row.excuse), fingerprints[place]});
    if (!row.sampled) {  // a scan alone is no ground for "ok"
      if (row.excuse.empty()) result.unchecked = "its verdict had not come yet";
      continue;
    }
    std::vector<Json> milder;
    for (size_t kind = 0; kind < row.tallies.size(); ++kind) {
      if (!row.tallies[kind].count) continue;
      result.check = check_json(row, kind, milder);
      if (kind) milder.push_back(check_json(row, kind, {}));
    }
  }
  return results;
}

}  // namespace convscope
