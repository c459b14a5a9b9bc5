// A map that forgets what has gone unused, for what is kept about each size of an endless job.
#pragma once

#include <optional>
#include <utility>
#include <vector>

namespace convscope {

// An entry lasts until at least `kKept` others have been used. Keys are hashes. The tables are
// flat, since small, lasting allocations among a job's tensors would fragment the heap.
template <class Value, size_t kKept = 8192>
class Recent {
 public:
  // The pointer is good until the next call.
  Value* find(size_t key) {
    if (Slot& slot = slot_in(newer_, key)) return &slot->second;
    Slot& older = slot_in(older_, key);
    return older ? &add(key, std::move(older->second)) : nullptr;
  }

  Value& operator[](size_t key) {
    Value* const found = find(key);
    return found ? *found : add(key, Value());
  }

 private:
  using Slot = std::optional<std::pair<size_t, Value>>;
  static constexpr size_t kSlots = 2 * kKept;

  // The key's own, or the empty one that it would take.
  static Slot& slot_in(std::vector<Slot>& table, size_t key) {
    size_t place = key % kSlots;
    while (table[place] && table[place]->first != key) place = (place + 1) % kSlots;
    return table[place];
  }

  Value& add(size_t key, Value value) {
    if (++used_ > kKept) {
      std::swap(newer_, older_);
      for (Slot& slot : newer_) slot.reset();
      used_ = 1;
    }
    return slot_in(newer_, key).emplace(key, std::move(value)).second;
  }

  std::vector<Slot> newer_ = std::vector<Slot>(kSlots), older_ = std::vector<Slot>(kSlots);
  size_t used_ = 0;  // of newer_
};

}  // namespace convscope
