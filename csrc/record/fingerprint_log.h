// The fingerprints of a recording's first calls, in the order of execution. Its size is bounded.
// Guarded by state_mutex().
#pragma once

#include <unordered_map>

#include "check/live_check.h"

namespace convscope {

// By Role, a number that names one tensor in one state, or zero. Two passes that give the same
// number read the same bits, so the second need not read them again.
using SharedOperands = std::array<uint64_t, 3>;

class FingerprintLog {
 public:
  static constexpr int64_t kMostSteps = 32;
  static constexpr size_t kMostCalls = 16'384;

  struct Entry {
    std::optional<size_t> row;  // none if a full recording left it out
    int64_t step;
    int threads;           // the CPU's, among which a sum may be split
    uint16_t strides = 0;  // a digest of its tensors', which PyTorch's own kernels may sum by
    Fingerprints taken = {};
    std::array<std::optional<size_t>, 3> read_by = {};
  };

  // A place for this call, which has no fingerprints so far. Nothing once the log is complete.
  std::optional<size_t> add(std::optional<size_t> row, int64_t step, int threads);
  // By Role, the operands that an earlier call has read for this one. Notes the others.
  std::array<bool, 3> share(size_t place, const SharedOperands& operands);
  void note_strides(size_t place, const Layout& layout);
  void fill(size_t place, const Fingerprints& taken);

  const std::vector<Entry>& entries() const { return entries_; }
  // For each row, its calls as python/convscope/rows/fingerprints.py reads them.
  static std::vector<std::vector<std::string>> texts(const std::vector<Entry>& entries,
                                                     size_t rows);

 private:
  static std::string text_of(const std::vector<Entry>& entries, size_t place);

  std::vector<Entry> entries_;
  std::unordered_map<uint64_t, size_t> readers_;
};

}  // namespace convscope
