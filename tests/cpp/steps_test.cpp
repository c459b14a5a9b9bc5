#include "record/steps.h"

#include "expect.h"

using namespace convscope;

namespace {

// A capital is a forward that builds a graph, a small letter one that does not, and < a backward.
std::string steps_of(const std::string& calls) {
  StepCounter counter;
  std::string steps;
  for (const char call : calls) {
    StepHint hint;
    hint.in_backward = call == '<';
    hint.builds_graph = call >= 'A' && call <= 'Z';
    hint.identity[0] = call;
    steps += std::to_string(counter.observe(hint) % 10);
  }
  return steps;
}

}  // namespace

TEST(a_training_step_ends_with_its_backward) {
  EXPECT(steps_of("AB<<AB<<") == "11112222");
  EXPECT(steps_of("ABAB<<ABAB<<") == "111111222222");  // two views of one batch
  EXPECT(steps_of("<<AB") == "1122");                  // the block opened at a backward
}

TEST(an_inference_step_begins_when_its_first_layer_comes_round) {
  EXPECT(steps_of("abcbabcb") == "11112222");
}

TEST(inference_without_no_grad_is_found_out) { EXPECT(steps_of("AAAAAAAAAA") == "1111111190"); }

TEST(steps_are_found_again_when_the_first_call_never_comes_back) {
  LastingStepCounter counter;
  std::string openers;
  std::string calls = "x";
  for (int step = 0; step < 260; ++step) calls += "abcb";
  for (const char call : calls) {
    if (counter.begins_step({.identity = {call}})) openers += call;
  }
  EXPECT(openers == "xaaaa", openers);
}
