"""From a workload's problems to the tasks that the scheduler is given."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Container, Iterable

from convscope.native.picks import scaled_us
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.tuning.attempt import Attempt
from convscope.values.families import FEW_SIZES, by_family, spanning
from convscope.values.problem import Problem

OptionsFor = Callable[[Job], Options]


class Task:
    """One size, or many sizes of one family, with a search for each of the few that are timed."""

    def __init__(self, jobs: list[Job], options_for: OptionsFor, *, sizes_vary: bool) -> None:
        self.jobs, self._options_for, self._sizes_vary = jobs, options_for, sizes_vary
        # What it counts for beside the others: a guess, until something has been timed.
        self.weight_us = sum(job.weight_us() for job in jobs)

    @functools.cached_property
    def attempts(self) -> list[Attempt]:
        by_size = {job.problem.input: job for job in self.jobs}
        return [
            Attempt(job, dataclasses.replace(self._options_for(job), sizes_vary=self._sizes_vary))
            for job in map(by_size.__getitem__, spanning(list(by_size)))
        ]

    @property
    def typical(self) -> Attempt:
        """The one whose baseline is timed for them all."""
        return self.attempts[len(self.attempts) // 2]

    def estimate_from(self, timed: Problem, call_us: float) -> None:
        self.weight_us = sum(j.calls * scaled_us(call_us, timed, j.problem) for j in self.jobs)


def heaviest_first(tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: -task.weight_us)


def tasks_of(
    jobs: list[Job], options_for: OptionsFor, passing: Container[Problem] = ()
) -> list[Task]:
    """A task for each size of a family that has few. Many sizes, or `passing` ones, share one."""
    tasks = []
    for family in by_family(jobs, lambda job: job.problem).values():
        few = len(family) <= FEW_SIZES or options_for(family[0]).times_every_size
        own = [job for job in family if few and job.problem not in passing]
        tasks += [Task([job], options_for, sizes_vary=len(family) > 1) for job in own]
        if rest := [job for job in family if not few or job.problem in passing]:
            tasks.append(Task(rest, options_for, sizes_vary=True))
    return heaviest_first(tasks)
