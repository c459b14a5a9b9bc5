// Counts calls by layer, problem and algorithm. Its size follows the distinct rows, up to a limit.
#pragma once

#include <atomic>
#include <chrono>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "aten/layer.h"
#include "aten/recurring_map.h"
#include "aten/switches.h"
#include "record/checker.h"
#include "record/outcome.h"
#include "record/steps.h"

namespace convscope {

struct RecorderOptions {
  ModelNames names;
  std::optional<int64_t> steps;
  std::optional<double> seconds;  // from the first convolution
  bool follow_picks = false, follow_calls = false;
  bool nvtx = false;
  bool keep_cudnn_json = false;
  std::shared_ptr<Checker> checker;  // null unless results are checked
  // Runs on the thread of the call, with no lock held.
  std::function<void(int device)> after_new_row = nullptr;
};

struct Call;

// Where in the program a call was made.
struct CallFacts {
  const Layer* layer;
  bool benchmark;  // the flag, at this call
  bool captured;   // into a CUDA graph
  StepHint hint;
  bool replayed = false;  // by such a graph
};

// Safe to use from any thread.
class Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  explicit Recorder(RecorderOptions settings) : options(std::move(settings)) {}

  // Returns nothing once the recording has reached its limit.
  std::optional<Tallied> add(const Call& call, const Outcome& outcome, const CallFacts& facts);
  void count_skipped(const std::string& reason);

  bool finished() const;  // its steps or seconds are used up
  size_t row_count() const;
  Json to_json() const;

  const RecorderOptions options;

 private:
  struct Counts {
    int64_t calls = 0, benchmark_calls = 0, captured_calls = 0, replayed_calls = 0;
  };
  struct Row {
    // What every call updates comes first, to share one cache line.
    Counts counts = {};
    bool has_run = false;  // and has not only been captured
    std::optional<std::string> layer;
    std::string model;
    bool compiled = false;
    Problem problem;
    int device = 0;
    Switches switches;
    Outcome outcome;
    std::array<bool, 3> copied = {};
    int64_t first_step = 0;
  };

  // Finds a row again without reading its names or its problem, which are seldom still in the
  // processor's cache by the next step.
  struct Shortcut {
    Serial call, layer, plan;

    bool operator==(const Shortcut&) const = default;
    struct Hash {
      size_t operator()(const Shortcut& key) const {
        return (key.call * 8191 + key.layer) * 8191 + key.plan;
      }
    };
  };

  double elapsed_seconds() const;

  Row new_row(const Call& call, const Outcome& outcome, const CallFacts& facts) const;
  const std::string& key_for(const Call& call, const Outcome& outcome, const CallFacts& facts);
  size_t add_row(const std::string& key, Row row);
  // These add it if it is new, and give nothing if there is no room for it.
  std::optional<size_t> look_up_row(const Call& call, const Outcome& outcome,
                                    const CallFacts& facts);
  std::optional<size_t> row_for(const Call& call, const Outcome& outcome, const CallFacts& facts);
  bool is_running(const CallFacts& facts);
  static void tally(Row& row, const Outcome& outcome, const CallFacts& facts);
  Tallied leave_out(Row row, std::string key);
  std::string line_to_follow(const Row& row, const Outcome& outcome, bool is_new) const;

  std::vector<Row> rows_;
  std::unordered_map<std::string, size_t> index_;
  RecurringMap<Shortcut, size_t, Shortcut::Hash> shortcuts_;
  std::unordered_set<size_t> kinds_;  // of the rows; see look_up_row
  size_t weight_ = 0;                 // of the rows; see add_row
  int64_t unlisted_calls_ = 0;
  std::unordered_map<std::string, int64_t> skipped_;
  std::set<std::string> why_unnamed_;  // of compiled calls
  std::chrono::steady_clock::time_point start_;
  int64_t steps_ = 0;
  bool out_of_steps_ = false;
  StepCounter step_counter_;
  std::string key_;  // kept for its memory
};

// The one whose calls and rows are marked for torch.profiler, of which a process has one too.
inline std::atomic<const Recorder*> traced_recorder = nullptr;

}  // namespace convscope
