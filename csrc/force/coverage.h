// How many of an apply block's calls had a pick. Guarded by state_mutex().
#pragma once

#include <map>
#include <unordered_map>

#include "core/problem.h"

namespace convscope {

struct Coverage {
  // A job with ever new shapes must not grow for ever.
  static constexpr size_t kMostUnseen = 10'000;
  // python/convscope/results/coverage.py has the same share, for the end of a block.
  static constexpr double kLowShare = 0.5;
  // A block may never end, so it is also judged after this many calls.
  static constexpr int64_t kCallsToJudge = 20'000;

  int64_t calls = 0;               // on the devices that the picks are for
  int64_t picked = 0, nearby = 0;  // ran their own pick, or a nearby one
  int64_t declined = 0;            // had a pick that could not run
  int64_t heuristic = 0;           // at a size that tuning was given, and left to the heuristic
  int64_t fused = 0;               // had a pick that was not worth unfusing them for
  std::unordered_map<Problem, int64_t, ProblemHash> unseen;  // with their calls
  std::map<std::string, int64_t> elsewhere;                  // calls, by the device's name

  bool is_low() const { return picked + nearby + heuristic < kLowShare * calls; }

  Json to_json() const {
    std::vector<Json> problems, devices;
    for (const auto& [problem, count] : unseen) {
      problems.push_back(std::vector<Json>{problem.to_json(), count});
    }
    for (const auto& [name, count] : elsewhere) devices.push_back(std::vector<Json>{name, count});
    return Json::object({{"calls", calls},
                         {"picked", picked},
                         {"nearby", nearby},
                         {"declined", declined},
                         {"heuristic", heuristic},
                         {"fused", fused},
                         {"unseen", problems},
                         {"elsewhere", devices}});
  }
};

}  // namespace convscope
