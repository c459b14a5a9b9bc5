"""The one scheduler, for tune and auto. They differ in the Device and the Store that they bring."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

from convscope.picks.file import Pick
from convscope.results.problem_files import Job
from convscope.search.family import shared_picks, standing_for
from convscope.tuning.attempt import Device, Disturbed
from convscope.tuning.plan import Task, heaviest_first
from convscope.values.floor import ceilings_of, floor

# At most this much of a budget goes on timing PyTorch's picks, to learn what each task can save.
BASELINES_PART = 0.25
# Caches and Winograd can beat a floor, so a call that is at its own can still save this much.
LEAST_SAVING = 0.05
# This much of what is left is dealt out evenly, so that one slow problem cannot starve the rest.
EVEN_PART = 0.5
# With less, a search would spend its time on making tensors and on the check.
SHORTEST_SHARE_SECONDS = 2.0


class Store(Protocol):
    """Where picks go."""

    def add(self, job: Job, pick: Pick) -> None:
        """A later pick for the same job replaces this one."""

    def after(self, task: Task) -> None:
        """Its searches have had their share of time, and their picks have been added."""


@dataclass
class Scheduler:
    device: Device
    store: Store
    progress: Callable[[list[Task], str], Iterable[Task]] = lambda tasks, _: tasks
    notes: list[str] = field(default_factory=list)

    def _left(self) -> float:
        return self.device.deadline - time.monotonic()

    def _estimate_savings(self, tasks: list[Task]) -> None:
        """Arithmetic is a poor guide: a depthwise layer can take twenty times its floor."""
        enough = max((1 - BASELINES_PART) * self._left(), SHORTEST_SHARE_SECONDS)
        for task in self.progress(tasks, "Timing PyTorch's picks"):
            if self._left() <= enough:
                break
            attempt, seconds = task.typical, max(self._left() / len(tasks), SHORTEST_SHARE_SECONDS)
            if time_us := attempt.time_baseline(self.device, seconds):
                timed = attempt.job.problem
                ceilings = ceilings_of(self.device.worker.environment, timed)
                floor_us = floor(timed, ceilings).time_us if ceilings else 0
                task.estimate_from(timed, max(time_us - floor_us, LEAST_SAVING * time_us))

    def _join_family(self, task: Task) -> None:
        """Seeks one algorithm for all the timed sizes, and gives the others to the nearest."""
        tuned = [attempt for attempt in task.attempts if attempt.pick]
        picks = [attempt.pick for attempt in tuned if attempt.pick]
        if self._left() > 0:
            with contextlib.suppress(Disturbed):  # then each size keeps its own winner
                with self.device.turn():
                    for bench in filter(None, (attempt.bench for attempt in tuned)):
                        bench.deadline = self.device.deadline
                    shared = shared_picks([each.tuner for each in tuned if each.tuner])
                picks = shared or picks
        sizes = [job.problem.input for job in task.jobs]
        picks = standing_for(picks, sizes, at_any_distance=len(picks) == len(task.attempts))
        for attempt, pick in zip(tuned, picks, strict=True):
            self.store.add(attempt.job, pick)

    def _close(self, task: Task) -> None:
        self.notes += [note for attempt in task.attempts for note in attempt.notes()]
        task.attempts.clear()  # each holds all its candidates

    def _round(self, tasks: list[Task]) -> tuple[list[Task], list[Task]]:
        """Returns those that want more time, and those whose turn never came."""
        wanting: list[Task] = []
        weights = list(itertools.accumulate(task.weight_us for task in reversed(tasks)))[::-1]
        searches = sum(len(task.attempts) for task in tasks)
        for done, task in enumerate(self.progress(tasks, "Tuning")):
            if (left := self._left()) <= 0:
                return wanting, tasks[done:]
            count = len(task.attempts)
            by_weight = task.weight_us / weights[done] if weights[done] else 0
            part = EVEN_PART * count / searches + (1 - EVEN_PART) * by_weight
            seconds = min(max(part * left / count, SHORTEST_SHARE_SECONDS), left / count)
            searches -= count
            for attempt in task.attempts:
                attempt.go_on(self.device, seconds)
                if attempt.pick:  # at once, in case of Ctrl-C within a family
                    self.store.add(attempt.job, attempt.pick)
            if len(task.jobs) > 1:
                self._join_family(task)
            self.store.after(task)
            if any(attempt.wants_more_time() for attempt in task.attempts):
                wanting.append(task)
            else:
                self._close(task)
        return wanting, []

    def tune(self, tasks: list[Task]) -> None:
        """Under a budget, what the quick searches leave goes back to those that were cut short."""
        if self.device.deadline < math.inf and len(tasks) > 1:
            self._estimate_savings(tasks)
        wanting, untuned = self._round(heaviest_first(tasks))
        while wanting and self._left() > SHORTEST_SHARE_SECONDS:
            again, passed_over = self._round(wanting)
            wanting = again + passed_over
        for task in wanting:
            self._close(task)
        if untuned:
            self.notes.append(f"The budget ran out before {untuned[0].jobs[0].problem}.")
