// A map that forgets what has gone unused, for what is kept about each size of an endless job.
#pragma once

#include <unordered_map>
#include <utility>

namespace convscope {

// An entry lasts until at least `kKept` others have been used. Keys are hashes, to keep it small.
template <class Value, size_t kKept = 8192>
class Recent {
 public:
  // The pointer is good until the next call.
  Value* find(size_t key) {
    if (const auto found = newer_.find(key); found != newer_.end()) return &found->second;
    auto older = older_.extract(key);
    return older ? &add(key, std::move(older.mapped())) : nullptr;
  }

  Value& operator[](size_t key) {
    Value* const found = find(key);
    return found ? *found : add(key, Value());
  }

 private:
  Value& add(size_t key, Value value) {
    if (newer_.size() >= kKept) older_ = std::exchange(newer_, {});
    return newer_[key] = std::move(value);
  }

  std::unordered_map<size_t, Value> newer_, older_;
};

}  // namespace convscope
