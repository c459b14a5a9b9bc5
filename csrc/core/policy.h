// PyTorch's rules for which engines it may pick.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/notes.h"
#include "core/operation.h"

namespace convscope {

// An engine that PyTorch never uses. A zero rank or architecture stands for any.
struct Erratum {
  Operation operation;
  int64_t engine;
  int64_t rank;
  int64_t architecture;  // 90 for sm_90
};

// These depend on the torch version and the environment. Set once, before any other use.
struct Policy {
  std::vector<Erratum> errata;
  bool heuristic_b = false;
};
Policy& policy();

// Which of the user's settings these notes would break; empty if none.
std::string broken_setting(const Problem& problem, Notes notes);

// Why PyTorch would not pick this algorithm; empty if it may.
std::string exclusion(const Problem& problem, int architecture, const std::string& id, Notes notes);

}  // namespace convscope
