#include "dispatch/blocks.h"
#include "dispatch/hook.h"
#include "force/prepare_picks.h"
#include "gpu/kernel_file.h"
#include "library/convscope.h"
#include "library/ending.h"
#include "library/libtorch.h"
#include "library/rules.h"

namespace convscope {
namespace {

// Guarded by state_mutex().
std::shared_ptr<Rule>& served_rule() {
  static auto& rule = *new std::shared_ptr<Rule>;
  return rule;
}

// The new one opens before the old one closes, so no request in between goes without picks.
void serve(std::shared_ptr<Rule> rule) {
  if (rule) open_block(rule);
  std::unique_lock lock(state_mutex());
  served_rule().swap(rule);
  lock.unlock();
  if (rule) close_block(rule);
}

void apply_file(const char* path, int flags) {
  const auto insist_on = [](bool holds, const std::string& complaint) {
    if (!holds) throw std::runtime_error(complaint);
  };
  insist_on(path && *path, "No picks file was named.");
  insist_on(!(flags & ~CONVSCOPE_NEARBY), "The flags are not known: " + std::to_string(flags));
  const std::string foreign = why_libtorch_is_foreign();
  insist_on(foreign.empty(), foreign);
  const auto picks = read_picks_file(path);
  insist_on(picks->why_unusable.empty(), path + (": " + picks->why_unusable));
  const auto rule = rule_that_applies(picks, flags & CONVSCOPE_NEARBY, /*fallback=*/true);
  rule->passes_to_forks = true;
  install_hook();
  serve(rule);
}

void prepare_served(int device) {
  std::unique_lock lock(state_mutex());
  const std::shared_ptr<Rule> rule = served_rule();
  lock.unlock();
  if (!rule) throw std::runtime_error("No picks are applied.");
  const PreparedPicks prepared = prepare_picks(rule, open_blocks()->rules, device);
  std::string lines;
  for (const std::string& message : prepared.messages) {
    lines += (lines.empty() ? "" : "\n") + message;
  }
  if (prepared.failed) throw std::runtime_error(lines);
  if (!lines.empty()) say_on_stderr(lines);
}

template <class Work>
const char* failure_of(Work work) noexcept {
  thread_local char message[2048];
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    std::snprintf(message, sizeof message, "%s", error.what());
    return message;
  }
}

}  // namespace
}  // namespace convscope

const char* convscope_apply(const char* picks_file, int flags) {
  return convscope::failure_of([&] { convscope::apply_file(picks_file, flags); });
}

const char* convscope_load_kernels(const char* kernels_file) {
  return convscope::failure_of(
      [&] { convscope::load_kernel_file(kernels_file ? kernels_file : ""); });
}

const char* convscope_prepare(int device) {
  return convscope::failure_of([&] { convscope::prepare_served(device); });
}

double convscope_share() {
  using namespace convscope;
  const std::lock_guard lock(state_mutex());
  if (!served_rule()) return -1;
  const Coverage& met = std::get<Apply>(served_rule()->action).coverage;
  int64_t calls = met.calls;
  // A GPU's job may well prepare its data on the CPU.
  const bool counts_cpu = !met.calls && met.elsewhere.size() == 1;
  for (const auto& [device, count] : met.elsewhere) {
    if (device != "cpu" || counts_cpu) calls += count;
  }
  return calls ? static_cast<double>(met.picked + met.nearby) / calls : -1;
}

void convscope_stop() {
  convscope::failure_of([] { convscope::serve(nullptr); });
}
