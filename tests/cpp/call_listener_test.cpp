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

// As the tap tells it. A plan's address stands for the plan.
void execute(Observer& observer, const Outcome& plan, bool succeeds = true) {
  observer.executed(observer.pass_executing(&plan), plan, succeeds);
}

}  // namespace

TEST(cached_plans_go_to_the_passes_in_order) {
  const Problem data = problem_for("backward_data"), filter = problem_for("backward_filter");
  const Outcome first = plan_named("eng1"), second = plan_named("eng2");
  Observer observer(data, &filter);
  execute(observer, first);
  execute(observer, second);
  EXPECT(observer.conclude(0).algorithm == "eng1" && observer.conclude(1).algorithm == "eng2");
  EXPECT(observer.conclude(1).chosen == Chosen::Cached);
}

TEST(the_heuristic_pick_is_the_first_that_ran) {
  const Problem data = problem_for("backward_data"), filter = problem_for("backward_filter");
  const Outcome cached = plan_named("eng1"), failing = plan_named("eng2"),
                pick = plan_named("eng3");
  Observer observer(data, &filter);
  execute(observer, cached);
  observer.search_began(Operation::BackwardFilter);
  for (const Outcome* plan : {&failing, &pick}) {
    observer.plan_created(plan);
    execute(observer, *plan, plan == &pick);
  }
  EXPECT(observer.conclude(0).algorithm == "eng1" && observer.conclude(0).chosen == Chosen::Cached);
  const Outcome& found = observer.conclude(1);
  EXPECT(found.algorithm == "eng3" && found.chosen == Chosen::Heuristic && found.trials.empty());
}

TEST(the_autotuners_last_execution_is_the_pick_and_no_trial) {
  const Problem forward = problem_for("forward");
  const Outcome quick = plan_named("eng1"), slow = plan_named("eng2");
  Observer observer(forward);
  observer.search_began(Operation::Forward);
  for (const Outcome* plan : {&quick, &slow}) observer.plan_created(plan);
  for (const Outcome* plan : {&quick, &slow}) {
    execute(observer, *plan);  // its warm-up
    execute(observer, *plan);
    observer.timed(plan == &quick ? 1 : 2);
  }
  execute(observer, quick);
  const Outcome& found = observer.conclude(0);
  EXPECT(found.algorithm == "eng1" && found.chosen == Chosen::Autotuned);
  EXPECT(found.trials.size() == 2 && found.trials[1].microseconds == 2000);
}

TEST(a_call_that_never_reached_cudnn_has_no_backend) {
  const Problem forward = problem_for("forward");
  EXPECT(Observer(forward).conclude(0).backend.empty());
  EXPECT(!Observer::current());
}
