// PyTorch's rules for which algorithms it may pick, and in what order. This is their one owner:
// Python is given the conclusions.
#pragma once

#include "core/candidate.h"
#include "cudnn/errata.h"

namespace convscope {

class Policy {
 public:
  // Reads the environment now. PyTorch reads it at its first convolution, so a script may set it
  // long after convscope has loaded.
  Policy(const Problem& problem, int architecture,
         const Versions& versions = Versions::of_this_build());

  // Why this must not run, whoever asks for it: it breaks a setting, or is banned as faulty.
  std::string prohibition(const AlgorithmId& id, Notes notes) const;
  // Why nothing should choose it on the user's behalf. They may still force it by name.
  std::string exclusion(const AlgorithmId& id, Notes notes) const;

  std::vector<List> heuristic_order() const;
  void assess(Candidate& candidate, bool pytorch_uses_cudnn) const;
  const std::vector<std::string>& doubts() const { return errata_.doubts(); }

 private:
  enum class Ban { None, Engine, WholeProblem, OfLaterTorch, OurOwn };

  Ban ban_on(const AlgorithmId& id) const;
  bool pytorch_would_try(const Candidate& candidate, bool pytorch_uses_cudnn) const;
  std::string why_not_picked(const Candidate& candidate, bool pytorch_uses_cudnn) const;

  Problem problem_;
  int architecture_;  // zero for the CPU
  Versions versions_;
  Errata errata_;
  bool mode_b_;
};

// Which of the user's settings these notes would break; empty if none.
std::string broken_setting(const Problem& problem, Notes notes);
// Why the user has ruled this algorithm's API out; empty if they have not.
std::string outside_chosen_api(const AlgorithmId& id);

// Whether torch.backends.cudnn.depthwise_kernel has any say in who runs this problem.
bool reads_depthwise_flag(const Problem& problem);
// The backend that PyTorch would choose on a GPU. Where there is one, ask PyTorch instead.
std::string predicted_backend(const Problem& problem, int architecture,
                              const Versions& versions = Versions::of_this_build());

}  // namespace convscope
