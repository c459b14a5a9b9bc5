"""What a running job still lacks picks for, and which of that is worth tuning."""

from __future__ import annotations

from collections.abc import Sequence

from convscope.native.picks import Lookup, scaled_us
from convscope.picks.file import Pick, is_finished
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.tuning.plan import Task, heaviest_first, tasks_of
from convscope.values.problem import Problem, canonical

# Tuning starts when the untuned problems take more than the first share of the convolutions' time,
# and goes on until they take less than the second. The gap keeps the next run from starting again
# over a problem that lay on the border.
SHARE_TO_START, SHARE_TO_LEAVE = 0.02, 0.01


def _defaults(job: Job) -> Options:
    return Options()


def untuned_tasks(jobs: list[Job], passing: set[Problem], known: Sequence[Pick]) -> list[Task]:
    """A size that keeps coming back needs its own pick, and any other only one within reach."""
    finished = list(filter(is_finished, known))
    tuned, near = {canonical(p.problem) for p in finished if p.layer is None}, Lookup(finished)
    tasks = []
    for task in tasks_of(jobs, _defaults, passing):
        vary = len(task.jobs) > 1 or task.jobs[0].problem in passing
        lacking = [
            j for j in task.jobs if not (near.nearest(j.problem) if vary else j.problem in tuned)
        ]
        if lacking:
            tasks.append(Task(lacking, _defaults, sizes_vary=vary))
    return tasks


class KnownTimes:
    """Estimates from whatever was timed at or near a size."""

    def __init__(self, known: Sequence[Pick]) -> None:
        self._timed = Lookup(known)

    def call_us(self, problem: Problem) -> float | None:
        found = self._timed.nearest(problem)
        if found is None or found.time_us is None:
            return None
        return scaled_us(found.time_us, found.problem, problem)

    def worth_tuning(self, tasks: list[Task], jobs: list[Job]) -> list[Task]:
        """The heaviest first. `jobs` are all that the tasks are part of."""
        for task in tasks:
            if call_us := self.call_us(typical := task.typical.job.problem):
                task.estimate_from(typical, call_us)
        lacking = {job.problem for task in tasks for job in task.jobs}
        total = untuned = sum(task.weight_us for task in tasks)
        for job in (job for job in jobs if job.problem not in lacking):
            total += job.calls * (self.call_us(job.problem) or 0) or job.weight_us()
        chosen = []
        for task in heaviest_first(tasks) if untuned > SHARE_TO_START * total else ():
            if untuned > SHARE_TO_LEAVE * total:
                chosen.append(task)
                untuned -= task.weight_us
        return chosen
