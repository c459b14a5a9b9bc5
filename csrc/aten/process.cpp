#include "aten/process.h"

#include <pthread.h>

#include <unordered_set>

namespace convscope {

// Shared objects are never destroyed: other threads may still convolve while the process exits.
std::mutex& state_mutex() {
  static std::mutex* const mutex = [] {
    const auto unlock = [] { state_mutex().unlock(); };
    pthread_atfork([] { state_mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *mutex;
}

bool first_time(const std::string& text) {
  constexpr size_t kMostRemembered = 100'000;
  static auto& seen = *new std::unordered_set<size_t>;
  const std::lock_guard lock(state_mutex());
  if (seen.size() >= kMostRemembered) seen.clear();
  return seen.insert(std::hash<std::string>()(text)).second;
}

}  // namespace convscope
