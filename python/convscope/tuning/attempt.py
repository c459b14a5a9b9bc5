"""One problem's search in the worker, which can go on from where its share of time ended."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from convscope.bench.client import Worker
from convscope.bench.protocol import Failed, OutOfTime
from convscope.bench.remote import RemoteBench
from convscope.bench.turns import turn_on
from convscope.picks.file import Pick
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.search.invariant import InvariantTuner
from convscope.search.tuner import NoPick, Tuner
from convscope.values import defaults
from convscope.values.words import Status

# The rest of a share is for the finalists and the check.
SEARCH_FRACTION = 0.7
# One candidate may take this much of a share before it counts as hung.
PATIENCE_FRACTION, SHORTEST_PATIENCE_SECONDS = 0.2, 3.0


@dataclass
class Budget:
    """A whole tune's. `deadline` is on time.monotonic."""

    worker: Worker
    deadline: float

    def left(self) -> float:
        return self.deadline - time.monotonic()

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The wait is another process's time, and moves the deadline."""
        asked_at, was_ready = time.monotonic(), self.worker.is_ready()
        with turn_on(self.worker.uuid):
            if was_ready:  # and may have left, idle, during the wait
                self.worker.ensure_running()
            self.deadline += time.monotonic() - asked_at
            yield


class Attempt:
    def __init__(self, job: Job, options: Options, budget: Budget) -> None:
        self.job = job
        self.tuner: Tuner | None = None
        self.pick: Pick | None = None
        self.options, self._budget = options, budget
        self._bench = RemoteBench(budget.worker, job, deadline=budget.deadline)
        self._failure: Exception | None = None

    def renew_deadline(self) -> None:
        self._bench.deadline = self._budget.deadline

    @contextlib.contextmanager
    def _turn(self, seconds: float) -> Iterator[Tuner]:
        patience = max(PATIENCE_FRACTION * seconds, SHORTEST_PATIENCE_SECONDS)
        self._bench.patience = min(patience, defaults.HANG_SECONDS)
        kind = InvariantTuner if self.options.batch_invariant else Tuner
        if self._budget.left() <= 0:
            raise OutOfTime
        with self._budget.turn():
            self.renew_deadline()
            stop_at = time.monotonic() + SEARCH_FRACTION * seconds
            self.tuner = self.tuner or kind.on(self._bench, self.job, self.options)
            self.tuner.stop_at = stop_at
            yield self.tuner

    def weigh(self, seconds: float) -> float | None:
        """Microseconds of PyTorch's pick, or at least so many if it hung. None if it cannot run."""
        try:
            with self._turn(seconds) as tuner:
                baseline = tuner.time_baseline()
        except Failed:  # the search will meet that too, and say so
            return None
        if baseline and baseline.status == Status.HUNG:
            return 1e6 * self._bench.patience
        return baseline.time_us if baseline else None

    def go_on(self, seconds: float) -> None:
        if self.pick and not self.wants_more_time():
            return
        try:
            with self._turn(seconds) as tuner:
                self.pick = tuner.run()
        except (NoPick, Failed) as reason:
            self._failure = reason.with_traceback(None)

    def wants_more_time(self) -> bool:
        """It ran into the end of its share, and not into the deadline."""
        return self.tuner is not None and self.tuner.cut_short and not self.tuner.search.late

    def ran_out_of_time(self) -> bool:
        cut = self.tuner is not None and (self.tuner.cut_short or bool(self.tuner.search.late))
        return cut or isinstance(self._failure, OutOfTime)

    def notes(self) -> list[str]:
        layers = ", ".join(self.job.layers())
        site = f"{layers or self.job.problem.name} {self.job.problem}".strip()
        if self.pick is None or self.tuner is None:
            return [] if self.ran_out_of_time() else [f"No pick for {site}: {self._failure}."]
        notes = [
            f"{candidate.id} crashed on {site}: {candidate.detail}."
            for candidate in self.tuner.search.results()
            if candidate.status == Status.CRASHED
        ]
        if troubles := " and ".join(self._bench.troubles):
            again = "The next tune repeats it."
            notes.insert(0, f"The search for {site} is unfinished, since {troubles}. {again}")
        return notes
