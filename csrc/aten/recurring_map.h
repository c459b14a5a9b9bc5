// A map for keys that come round in the same order at each step, as a job's calls do.
//
// By then an entry has left the processor's caches, so each link of a hash chain is a wait for
// memory. An entry therefore notes the one that followed it, which is fetched while the job goes
// on, and tried first.
#pragma once

#include <cstddef>
#include <unordered_map>

namespace convscope {

// Starts fetching these objects for a later call. It reads nothing, so any pointer will do.
template <class T>
void prefetch(const T* objects, size_t count = 1) {
  constexpr size_t kLine = 64;
  const auto start = reinterpret_cast<size_t>(objects);
  for (size_t line = start / kLine * kLine; line < start + count * sizeof(T); line += kLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
  }
}

// Even `find` changes it. A value stays where it is until `clear`.
template <class Key, class Value, class Hash = std::hash<Key>>
class RecurringMap {
 public:
  RecurringMap() = default;
  RecurringMap(const RecurringMap&) = delete;

  Value* find(const Key& key) {
    Node* node = last_ ? last_->second.next : nullptr;
    if (!node || node->first != key) {
      const auto found = nodes_.find(key);
      if (found == nodes_.end()) return nullptr;
      node = &*found;
    }
    return &visit(*node);
  }

  Value& operator[](const Key& key) {
    Value* const found = find(key);
    return found ? *found : visit(*nodes_.try_emplace(key).first);
  }

  // What followed the last one before, or null. Its user may prefetch what it points to.
  const Value* expected() const {
    return last_ && last_->second.next ? &last_->second.next->second.value : nullptr;
  }

  size_t size() const { return nodes_.size(); }
  void clear() { RecurringMap().swap(*this); }
  void swap(RecurringMap& other) {
    nodes_.swap(other.nodes_);
    std::swap(last_, other.last_);
  }

 private:
  struct Entry;
  using Node = std::pair<const Key, Entry>;
  struct Entry {
    Value value = {};
    Node* next = nullptr;
  };

  Value& visit(Node& node) {
    if (last_) last_->second.next = &node;
    last_ = &node;
    if (const Node* next = node.second.next) prefetch(next->second.next);
    return node.second.value;
  }

  std::unordered_map<Key, Entry, Hash> nodes_;
  Node* last_ = nullptr;
};

}  // namespace convscope
