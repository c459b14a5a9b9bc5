#include "record/fingerprint_log.h"

#include <cinttypes>
#include <cstdio>

namespace convscope {

std::optional<size_t> FingerprintLog::add(std::optional<size_t> row, int64_t step, int threads) {
  if (step > kMostSteps || entries_.size() >= kMostCalls) return std::nullopt;
  entries_.push_back({row, step, threads});
  return entries_.size() - 1;
}

std::array<bool, 3> FingerprintLog::share(size_t place, const SharedOperands& operands) {
  std::array<bool, 3> known = {};
  for (Role role : kRoles) {
    if (!operands[role]) continue;
    const auto [reader, is_first] = readers_.try_emplace(operands[role], place);
    // A thread that has ended may have left a number behind, which a new thread comes to again.
    if (is_first || entries_[reader->second].step != entries_[place].step) {
      reader->second = place;
      continue;
    }
    entries_[place].read_by[role] = reader->second;
    known[role] = true;
    readers_.erase(reader);
  }
  return known;
}

void FingerprintLog::note_strides(size_t place, const Layout& layout) {
  uint64_t digest = 0;
  for (Role role : kRoles) {
    for (int64_t stride : layout.strides[role]) digest = kernels::scramble(digest + stride);
  }
  entries_[place].strides = static_cast<uint16_t>(digest);
}

void FingerprintLog::fill(size_t place, const Fingerprints& taken) {
  entries_[place].taken = taken;
}

std::string FingerprintLog::text_of(const std::vector<Entry>& entries, size_t place) {
  const Entry& entry = entries[place];
  const std::string start = std::to_string(place + 1) + ' ' + std::to_string(entry.step);
  Fingerprints all = entry.taken;
  for (Role role : kRoles) {
    if (!all[role] && entry.read_by[role]) all[role] = entries[*entry.read_by[role]].taken[role];
    if (!all[role]) return start;
  }
  std::string text = start;
  for (const auto& fingerprint : all) {
    char digits[18];
    std::snprintf(digits, sizeof digits, " %016" PRIx64, fingerprint.value_or(0));
    if (fingerprint) text += digits;
  }
  text += " s" + std::to_string(entry.strides);
  if (entry.threads) text += " t" + std::to_string(entry.threads);
  return entry.taken[kInput] ? text : text + " ?";
}

std::vector<std::vector<std::string>> FingerprintLog::texts(const std::vector<Entry>& entries,
                                                            size_t rows) {
  std::vector<std::vector<std::string>> found(rows);
  for (size_t place = 0; place < entries.size(); ++place) {
    const std::optional<size_t>& row = entries[place].row;
    if (row && *row < rows) found[*row].push_back(text_of(entries, place));
  }
  return found;
}

}  // namespace convscope
