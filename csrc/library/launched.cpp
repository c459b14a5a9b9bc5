#include "library/launched.h"

#include <cudnn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <system_error>
#include <thread>
#include <utility>

#include "dispatch/blocks.h"
#include "dispatch/hook.h"
#include "gpu/kernel_file.h"
#include "library/ending.h"
#include "library/rules.h"
#include "record/listener.h"

namespace convscope {
namespace {

class LaunchedProgram {
 public:
  explicit LaunchedProgram(std::string folder) : folder_(std::move(folder)) {
    const JsonValue request = JsonValue::parse(read_small_file(folder_ + "/request"));
    for (const JsonValue& rule : request.at("rules").items) {
      rules_.push_back(rule_from_json(rule, folder_ + "/picks"));
      rules_.back()->passes_to_forks = true;  // a server may fork its workers, or detach
    }
    if (const auto& kernels = request.at("kernels").text) load_kernel_file(*kernels);
    RecorderOptions options;
    if (const auto steps = request.at("steps").number) options.steps = std::min(*steps, 0x1p62);
    options.seconds = request.at("seconds").number;
    options.follow_picks = request.at("follow_picks").is_true;
    options.follow_calls = request.at("follow_calls").is_true;
    options.nvtx = request.at("nvtx").is_true;
    if (request.at("check").is_true) options.checker = std::make_shared<Checker>(std::nullopt);
    options.after_new_row = [this](int device) { after_new_row(device); };
    recorder_ = std::make_shared<Recorder>(std::move(options));
  }

  void begin() {
    for (const auto& rule : rules_) open_block(rule);
    open_block(recorder_);
    report(false);
  }

  // From an exit handler. It may be called again, and in a forked child.
  void end() noexcept try {
    if (getpid() != owner_ || has_ended_.exchange(true)) return;
    // A signal handler that calls exit() may have interrupted this very thread under either lock.
    if (!comes_free(state_mutex()) || !comes_free(reporting_)) return;
    const std::lock_guard lock(reporting_);
    close_block(recorder_);
    const auto& checker = recorder_->options.checker;
    if (checker) wait_until(kTimeForVerdicts, [&] { return !checker->collect(); });
    // Opened first, since the folder goes once the last report has been read.
    const int answer = open((folder_ + "/answer").c_str(), O_RDONLY | O_CLOEXEC);
    if (report(true) && answer >= 0) {
      wait_until(kTimeToAnswer, [&] { return flock(answer, LOCK_SH | LOCK_NB) == 0; });
      char failure[1024];
      if (const ssize_t size = read(answer, failure, sizeof failure); size > 0) {
        fail_unless_failed(1, std::string(failure, size));
      }
    }
    if (answer >= 0) close(answer);
  } catch (const std::exception& error) {
    say_on_stderr(error.what());
  }

  static inline LaunchedProgram* running = nullptr;

 private:
  using Clock = std::chrono::steady_clock;
  using Milliseconds = std::chrono::milliseconds;

  // A program may be killed at any moment. So a new row is reported before its call returns, until
  // that has taken this long in all, which a few hundred rows do.
  static constexpr Milliseconds kTimeForPromptReports{250};
  static constexpr Milliseconds kLeastRest{100};
  static constexpr int kRestsPerReport = 50;  // so that a large recording takes 2% of a core
  static constexpr Milliseconds kTimeForLock{3'000}, kTimeForVerdicts{10'000},
      kTimeToAnswer{60'000};

  template <class Condition>
  static bool wait_until(Milliseconds longest, Condition holds) {
    const auto deadline = Clock::now() + longest;
    while (!holds()) {
      if (Clock::now() > deadline) return false;
      std::this_thread::sleep_for(Milliseconds(2));
    }
    return true;
  }

  static bool comes_free(std::mutex& mutex) {
    return wait_until(kTimeForLock,
                      [&] { return std::unique_lock(mutex, std::try_to_lock).owns_lock(); });
  }

  // Once the time for prompt reports is used up, this never waits for a report of the watcher's.
  void after_new_row(int device) noexcept try {
    if (has_ended_) return;
    // Exit handlers run newest first, so this one comes while CUDA and the GPU's verdicts are
    // there.
    if (!has_used_[device >= 0].exchange(true)) std::atexit([] { running->end(); });
    if (prompt_time_.load() < kTimeForPromptReports) {
      const auto start = Clock::now();
      const std::lock_guard lock(reporting_);
      if (!has_ended_) report(false);
      prompt_time_ = prompt_time_.load() + (Clock::now() - start);
    }
    if (!is_watched_.exchange(true)) start_watching();
  } catch (const std::exception& error) {
    say_on_stderr(error.what());
  }

  void start_watching() {
    // A new thread inherits the mask, and signals are for the program's own threads.
    struct BlockedSignals {
      BlockedSignals() {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, &before);
      }
      ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
      sigset_t before;
    } blocked;
    std::thread([this, programs_mask = blocked.before] {
      watch();
      // The last thread to end runs the program's exit handlers.
      if (is_last_thread()) pthread_sigmask(SIG_SETMASK, &programs_mask, nullptr);
    }).detach();
  }

  // A program whose main() called pthread_exit ends with its last thread, so ours must not stay.
  // The main one is counted until then, as a zombie.
  static bool is_last_thread() {
    char text[1024] = {};
    const int file = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    const char* field = read(file, text, sizeof text - 1) > 0 ? std::strrchr(text, ')') : nullptr;
    close(file);
    if (!field || !std::string_view(field).starts_with(") Z")) return false;
    constexpr int kFieldsToThreads = 18;
    for (int i = 0; field && i < kFieldsToThreads; ++i) field = std::strchr(field + 1, ' ');
    return field && std::atoi(field) == 2;
  }

  void watch() noexcept try {
    for (auto due = Clock::now();;) {
      std::this_thread::sleep_for(kLeastRest);
      if (has_ended_ || is_last_thread()) return;
      if (Clock::now() < due) continue;
      const std::lock_guard lock(reporting_);
      if (has_ended_) return;
      const auto start = Clock::now();
      if (recorder_->finished()) close_block(recorder_);
      report(false);
      due = start + kRestsPerReport * (Clock::now() - start);
    }
  } catch (const std::exception& error) {
    say_on_stderr(error.what());
  }

  Json report_json(bool is_last) const {
    const auto& checker = recorder_->options.checker;
    const size_t verdicts_due = checker ? checker->collect() : 0;
    std::optional<Coverage> coverage;
    bool problems_matched = true;
    for (const auto& rule : rules_) {
      problems_matched &= rule->scope.problems.empty() || rule->problem_matched;
      const std::lock_guard lock(state_mutex());
      if (const auto* apply = std::get_if<Apply>(&rule->action)) coverage = apply->coverage;
    }
    return Json::object(
        {{"is_last", is_last},
         {"cudnn", cudnnGetVersion()},
         {"snapshot", recorder_->to_json()},
         {"finished", recorder_->finished()},
         {"outside_hook", convolutions_outside_hook()},
         {"verdicts_due", verdicts_due},
         {"coverage", coverage ? coverage->to_json() : Json()},
         {"problems_matched", problems_matched},
         {"overridden", is_last ? overridden_kernels() : std::vector<std::string>()}});
  }

  bool report(bool is_last) {
    const std::string text = report_json(is_last).text();
    const size_t digest = std::hash<std::string>()(text);
    if (digest == reported_) return true;
    const std::string path = folder_ + "/report", draft = path + ".draft";
    FILE* const file = std::fopen(draft.c_str(), "wbe");
    const bool written = file && std::fwrite(text.data(), 1, text.size(), file) == text.size();
    if (file && std::fclose(file) == 0 && written && rename(draft.c_str(), path.c_str()) == 0) {
      reported_ = digest;
      return true;
    }
    const std::string complaint = "Cannot write " + path + ": " +
                                  std::generic_category().message(errno) +
                                  ". The recording will lack the latest convolutions.";
    if (first_time(complaint)) say_on_stderr(complaint);
    return false;
  }

  const std::string folder_;
  const pid_t owner_ = getpid();
  std::vector<std::shared_ptr<Rule>> rules_;
  std::shared_ptr<Recorder> recorder_;
  std::atomic<bool> has_ended_ = false, is_watched_ = false;
  std::array<std::atomic<bool>, 2> has_used_ = {};  // the CPU, and a GPU

  std::mutex reporting_;  // guards changes to the rest
  std::atomic<Clock::duration> prompt_time_{};
  size_t reported_ = 0;
};

}  // namespace

void begin_launched_program(const std::string& folder) {
  LaunchedProgram::running = new LaunchedProgram(folder);
  LaunchedProgram::running->begin();
  std::atexit([] { LaunchedProgram::running->end(); });
}

}  // namespace convscope
