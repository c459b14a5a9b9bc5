// Decides how closely each call of a recording is checked, and keeps what comes of it for each row.
// Free of ATen, because the bindings include it. Safe to use from any thread.
#pragma once

#include <deque>

#include "check/live_check.h"
#include "record/fingerprint_log.h"

namespace convscope {

// Where a recording has counted a call.
struct Tallied {
  size_t row;
  int64_t step;
  // In place of `row`, for a call that a full recording has left out. It makes the row after all,
  // for a call at fault, unless even that room is used up. It needs state_mutex() to be held.
  std::function<std::optional<size_t>(bool is_wrong)> list = nullptr;
};

// The operands of the first call that was wrong.
struct WrongCall {
  size_t row;
  // By name, in row-major order. Empty if they were over the limit, or could not be copied.
  std::map<std::string, std::string> tensors;
};

struct CheckedCall {
  Subject subject;
  std::optional<Subject> bias_gradient;
  Place place;
  std::function<std::map<std::string, std::string>(int64_t most_bytes)> copy_operands;
  SharedOperands shared = {};
};

class Checker {
 public:
  // With `evidence_bytes`, each call waits for its verdict until one has been wrong: by the time
  // that a late verdict came, the tensors would be gone.
  explicit Checker(std::optional<int64_t> evidence_bytes) : evidence_bytes_(evidence_bytes) {}

  // First of all, so that a call which cannot be checked is known to lack fingerprints. Gives its
  // place among them, or nothing once they have all been taken. `threads` is zero on a GPU.
  std::optional<size_t> log_call(const Tallied& where, int threads);
  void check(const Tallied& where, const CheckedCall& call, std::optional<size_t> logged);
  void excuse(const Tallied& where, const std::string& reason);

  // Takes in the verdicts that have come, and returns how many are still to come.
  size_t collect();
  int64_t faults() const;  // grows whenever a row gets a verdict that is new to it, and not ok
  std::shared_ptr<const WrongCall> evidence() const;

  struct RowJson {
    Json check, unchecked, fingerprints = std::vector<Json>();
  };
  std::vector<RowJson> to_json(size_t rows) const;

 private:
  struct VerdictCount {
    int64_t count = 0, step = 0, order = 0, last_order = 0;
    Finding first;
    bool in_bias = false;
  };
  struct RowChecks {
    int64_t calls = 0, sampled = 0, vacuous_checks = 0;
    bool wants_full_check = true;
    std::array<VerdictCount, 4> tallies = {};  // by Finding::Kind
    std::optional<bool> tf32;                  // true once any call has shown it
    std::string excuse;
  };
  struct Pending {
    Tallied where;
    int64_t order;
    bool in_bias;
    std::optional<size_t> logged;
    LiveCheck live_check;
  };

  RowChecks& row_at(size_t place);
  LiveCheck::Depth next_depth(size_t place);
  void take_in(Pending& pending);
  static bool find_row(Tallied& where, Finding::Kind kind);
  void keep_evidence(Tallied& where, const CheckedCall& call);
  static Json check_json(const RowChecks& row, size_t kind, std::vector<Json> milder);

  const std::optional<int64_t> evidence_bytes_;
  std::vector<RowChecks> rows_;
  std::deque<Pending> pending_;
  FingerprintLog log_;
  std::shared_ptr<const WrongCall> evidence_;
  int64_t order_ = 0, faults_ = 0;
};

}  // namespace convscope
