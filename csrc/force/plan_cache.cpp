#include "force/plan_cache.h"

#include <bit>
#include <list>
#include <set>

#include "aten/process.h"
#include "force/recent.h"

namespace convscope {
namespace {

// A large model has a few hundred problems for each input size.
constexpr size_t kPlansPerThread = 2048;

struct PlanCache {
  using Entries = std::list<std::pair<std::string, CachedPlan>>;  // most recent first
  Entries entries;
  std::unordered_map<std::string_view, Entries::iterator> index;
};

// Destroying plans while the process exits has crashed cuDNN, so a thread that ends passes its
// cache on. That also spares short-lived threads, such as DataParallel's, from building anew.
class CacheLease {
 public:
  CacheLease() {
    const std::lock_guard lock(state_mutex());
    if (spare().empty()) spare().push_back(new PlanCache);
    cache = spare().back();
    spare().pop_back();
  }
  ~CacheLease() {
    const std::lock_guard lock(state_mutex());
    spare().push_back(cache);
  }

  PlanCache* cache;

 private:
  static std::vector<PlanCache*>& spare() {
    static auto* const caches = new std::vector<PlanCache*>;
    return *caches;
  }
};

PlanCache& thread_cache() {
  thread_local CacheLease lease;
  return *lease.cache;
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
Recent<Setback, kPlansPerThread>& setbacks() {
  static auto& known = *new Recent<Setback, kPlansPerThread>;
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

CachedPlan* find_plan(const std::string& key) {
  auto& [entries, index] = thread_cache();
  const auto found = index.find(key);
  if (found == index.end()) return nullptr;
  entries.splice(entries.begin(), entries, found->second);
  return &found->second->second;
}

void store_plan(const std::string& key, CachedPlan plan) {
  auto& [entries, index] = thread_cache();
  if (const auto found = index.find(key); found != index.end()) {
    found->second->second = std::move(plan);
    return;
  }
  entries.emplace_front(key, std::move(plan));
  index[entries.front().first] = entries.begin();
  if (entries.size() > kPlansPerThread) {
    index.erase(entries.back().first);
    entries.pop_back();
  }
}

void keep_for_ever(std::shared_ptr<const Algorithm> algorithm) {
  static auto* const kept = new std::set<std::shared_ptr<const Algorithm>>;
  const std::lock_guard lock(state_mutex());
  kept->insert(std::move(algorithm));
}

}  // namespace convscope
