// The engines that must not be used: PyTorch's own table, and the user's errata file.
//
// A fault belongs to a cuDNN version, so each holds on every torch, even one that came before the
// fault was known.
#pragma once

#include "core/ids.h"
#include "core/operation.h"

namespace convscope {

struct Versions {
  int torch;             // 211 for 2.11
  int64_t built_cudnn;   // what torch was compiled against, which is what its rules compare
  int64_t loaded_cudnn;  // what runs, and so what has the faults

  static Versions of_this_build();
};

class Errata {
 public:
  // `file` is CUDNN_ERRATA_JSON_FILE, or empty.
  Errata(const Versions& versions, const std::string& file);

  bool bans(const Problem& problem, int architecture, const EngineChoice& choice) const;
  bool this_torch_bans(const Problem& problem, int architecture, const EngineChoice& choice) const;
  // Why this table may fall short of PyTorch's.
  const std::vector<std::string>& doubts() const { return doubts_; }

 private:
  struct Rule {
    Operation operation;
    int64_t engine;
    int64_t rank = 0, architecture = 0;   // zero stands for any; 90 is sm_90
    int first_torch = 0;                  // the first that has this rule
    std::vector<std::string> knobs = {};  // all must occur somewhere in the id

    bool covers(const Problem& problem, int gpu, const EngineChoice& choice) const;
  };

  bool add_file(const std::string& file, int64_t cudnn);

  int torch_;
  std::vector<Rule> rules_;
  std::vector<std::string> doubts_;
};

}  // namespace convscope
