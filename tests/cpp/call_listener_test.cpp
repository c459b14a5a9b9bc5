#include "record/call_listener.h"

#include "expect.h"

using namespace convscope;

namespace {

Outcome plan_named(const char* id) {
  Outcome outcome = Outcome::of(Selector::parse(id).pattern, 0, 0);
  outcome.plan = next_serial();
  outcome.chosen = Chosen::Cached;
  return outcome;
}

Problem problem_for(const char* pass) {
  return Problem::parse({{"input", "1,1,4,4"}, {"weight", "1,1,3,3"}, {"pass", pass}});
}

// As the listener tells it. A plan's address stands for the plan.
void execute(CallListener& listener, const Outcome& plan, bool succeeds = true) {
  listener.executed(listener.pass_executing(&plan), plan, succeeds);
}

}  // namespace

TEST(cached_plans_go_to_the_passes_in_order) {
  const Problem data = problem_for("backward_data"), filter = problem_for("backward_filter");
  const Outcome first = plan_named("eng1"), second = plan_named("eng2");
  CallListener listener(data, &filter);
  execute(listener, first);
  execute(listener, second);
  EXPECT(listener.conclude(0).algorithm == "eng1" && listener.conclude(1).algorithm == "eng2");
  EXPECT(listener.conclude(1).chosen == Chosen::Cached);
}

TEST(the_heuristic_pick_is_the_first_that_ran) {
  const Problem data = problem_for("backward_data"), filter = problem_for("backward_filter");
  const Outcome cached = plan_named("eng1"), failing = plan_named("eng2"),
                pick = plan_named("eng3");
  CallListener listener(data, &filter);
  execute(listener, cached);
  listener.search_began(Operation::BackwardFilter);
  for (const Outcome* plan : {&failing, &pick}) {
    listener.plan_created(plan);
    execute(listener, *plan, plan == &pick);
  }
  EXPECT(listener.conclude(0).algorithm == "eng1" && listener.conclude(0).chosen == Chosen::Cached);
  const Outcome& found = listener.conclude(1);
  EXPECT(found.algorithm == "eng3" && found.chosen == Chosen::Heuristic && found.trials.empty());
}

TEST(the_autotuners_last_execution_is_the_pick_and_no_trial) {
  const Problem forward = problem_for("forward");
  const Outcome quick = plan_named("eng1"), slow = plan_named("eng2");
  CallListener listener(forward);
  listener.search_began(Operation::Forward);
  for (const Outcome* plan : {&quick, &slow}) listener.plan_created(plan);
  for (const Outcome* plan : {&quick, &slow}) {
    execute(listener, *plan);  // its warm-up
    execute(listener, *plan);
    listener.timed(plan == &quick ? 1 : 2);
  }
  execute(listener, quick);
  const Outcome& found = listener.conclude(0);
  EXPECT(found.algorithm == "eng1" && found.chosen == Chosen::Autotuned);
  EXPECT(found.trials.size() == 2 && found.trials[1].microseconds == 2000);
}

TEST(a_call_that_never_reached_cudnn_has_no_backend) {
  const Problem forward = problem_for("forward");
  EXPECT(CallListener(forward).conclude(0).backend.empty());
  EXPECT(!CallListener::current());
}
