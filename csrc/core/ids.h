// The text that names one algorithm, or a pattern over them. Nothing else takes it apart.
//
// python/convscope/values/ids.py reads the same grammar, and tests/samples/ids.tsv holds the two to
// each other. Only that side forgives spaces and letter case.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/notes.h"
#include "core/problem.h"

namespace convscope {

// An engine of the graph API with knob values. Knob types stay integers: cuDNN's enum grows.
struct EngineChoice {
  int64_t engine = 0;
  std::map<int64_t, int64_t> knobs;

  bool operator==(const EngineChoice&) const = default;
};

// One configuration of a route, such as its tile's sizes.
using Parameters = std::map<std::string, int>;

// `route:direct`, or `route:NAME:rows=64:stages=2`.
struct RouteChoice {
  std::string name;
  Parameters parameters = {};

  bool operator==(const RouteChoice&) const = default;
};

// `eng46_k2=4`, `legacy:FFT+FMA` or `native`, inside any number of routes: `route:crop/native`.
struct AlgorithmId {
  enum class Kind { None, Native, Engine, Legacy };  // None: a route that hands nothing on

  std::vector<RouteChoice> routes;  // outermost first
  Kind kind = Kind::None;
  EngineChoice choice;
  std::string legacy_name, legacy_math;  // the math is empty if it is the problem's plain one

  static AlgorithmId native();
  static AlgorithmId of_engine(EngineChoice choice);
  static AlgorithmId of_legacy(std::string name, std::string math);
  AlgorithmId inside(const RouteChoice& route) const;

  bool ends_in_cudnn() const { return kind == Kind::Engine || kind == Kind::Legacy; }
  bool is_cudnn() const { return routes.empty() && ends_in_cudnn(); }
  bool is_native() const { return routes.empty() && kind == Kind::Native; }
  std::string text() const;
  bool operator==(const AlgorithmId&) const = default;
};

// An id with parts left open: `eng46` for any knobs, `route:crop` for any parameters and inner
// algorithm, a family such as `winograd`. With everything open, it stands for PyTorch's heuristic
// choice.
struct Selector {
  AlgorithmId pattern;
  Notes family = 0;
  bool is_tf32 = false;  // the family of tensor cores, for float32 alone
  // An id, such as a tuned pick holds: `eng28` is then engine 28 with no knobs set.
  bool exact = false;
  std::string text;
  // This id as it stands, or a refusal. None of cuDNN's lists is fetched, which takes milliseconds.
  bool at_once = false;

  static Selector parse(const std::string& text, bool exact = false);  // throws Refused

  bool is_heuristic() const { return text.empty(); }
  // False if convscope must choose the engine itself.
  bool names_its_end() const { return pattern.kind != AlgorithmId::Kind::None; }
  Selector inner() const;  // without its outermost route
  bool concerns(const Problem& p) const { return !is_tf32 || p.dtype == DType::Float32; }
  bool selects(const AlgorithmId& id, Notes notes) const;
};

}  // namespace convscope
