#include "force/plan_cache.h"

#include <bit>
#include <list>
#include <map>
#include <set>

#include "aten/process.h"
#include "force/recent.h"

namespace convscope {
namespace {

// A large model has a few hundred problems for each input size.
constexpr size_t kPlansPerPass = 2048;

struct PlanCache {
  using Entries = std::list<std::pair<std::string, CachedPlan>>;  // most recent first
  Entries entries;
  std::unordered_map<std::string_view, Entries::iterator> index;
};

// Guarded by state_mutex(). Never destroyed: doing that while the process exits has crashed cuDNN.
PlanCache& cache_for(const Call& call) {
  static auto& caches = *new std::map<std::pair<int, Pass>, PlanCache>;
  return caches[{call.device, call.problem.pass}];
}

struct Setback {
  static constexpr Epoch kOpenEnded = UINT64_MAX;

  void count_call() {
    if (until == kOpenEnded && std::has_single_bit(++calls)) until = begin_epoch();
  }

  Epoch from = kOpenEnded, until = kOpenEnded;
  uint64_t calls = 0;
  std::string reason;
};

// Guarded by state_mutex().
Recent<Setback, kPlansPerPass>& setbacks() {
  static auto& known = *new Recent<Setback, kPlansPerPass>;
  return known;
}

}  // namespace

void note_setback(const std::string& key, Epoch epoch, const std::string& reason) {
  const std::lock_guard lock(state_mutex());
  Setback& setback = setbacks()[std::hash<std::string>()(key)];
  setback = {std::min(setback.from, epoch), Setback::kOpenEnded, setback.calls, reason};
  setback.count_call();
}

std::optional<std::string> setback_in(const std::string& key, Epoch epoch) {
  const std::lock_guard lock(state_mutex());
  Setback* setback = setbacks().find(std::hash<std::string>()(key));
  if (!setback || epoch < setback->from || epoch >= setback->until) return std::nullopt;
  setback->count_call();
  return setback->reason;
}

std::optional<CachedPlan> find_plan(const Call& call, const std::string& key, Serial rule) {
  const std::lock_guard lock(state_mutex());
  auto& [entries, index] = cache_for(call);
  const auto found = index.find(key);
  if (found == index.end()) return std::nullopt;
  entries.splice(entries.begin(), entries, found->second);
  std::optional plan = found->second->second;
  found->second->second.last_rule = rule;
  return plan;
}

void store_plan(const Call& call, const std::string& key, CachedPlan plan) {
  PlanCache::Entries dropped;  // outlasts the lock, since cuDNN may wait for the GPU to free a plan
  const std::lock_guard lock(state_mutex());
  auto& [entries, index] = cache_for(call);
  if (index.contains(key)) return;
  entries.emplace_front(key, std::move(plan));
  index[entries.front().first] = entries.begin();
  if (entries.size() > kPlansPerPass) {
    index.erase(entries.back().first);
    dropped.splice(dropped.end(), entries, std::prev(entries.end()));
  }
}

void keep_for_ever(std::shared_ptr<const Algorithm> algorithm) {
  static auto* const kept = new std::set<std::shared_ptr<const Algorithm>>;
  const std::lock_guard lock(state_mutex());
  kept->insert(std::move(algorithm));
}

}  // namespace convscope
