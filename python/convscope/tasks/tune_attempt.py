"""One problem's search in the worker, which can go on from where its share of time ended."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from convscope.bench.client import Worker
from convscope.bench.protocol import Failed
from convscope.bench.remote import RemoteBench
from convscope.bench.turns import turn_on
from convscope.search.efforts import Options
from convscope.search.invariant import InvariantTuner
from convscope.search.tuner import NoPick, Tuner
from convscope.values import defaults
from convscope.values.picks import Pick
from convscope.values.problem_files import Job
from convscope.values.words import Status

# The rest of a share is for the finalists and the check.
SEARCH_FRACTION = 0.7
# One candidate may take this much of a share before it counts as hung.
PATIENCE_FRACTION, SHORTEST_PATIENCE_SECONDS = 0.2, 3.0


class Attempt:
    """`deadline` is the whole tune's, on time.monotonic."""

    def __init__(self, worker: Worker, job: Job, options: Options, deadline: float) -> None:
        self.job = job
        self.tuner: Tuner | None = None
        self.pick: Pick | None = None
        self._worker, self.options, self._deadline = worker, options, deadline
        self._bench = RemoteBench(worker, job, deadline=deadline)
        self._failure: str | None = None

    @contextlib.contextmanager
    def _turn(self, seconds: float) -> Iterator[Tuner]:
        patience = max(PATIENCE_FRACTION * seconds, SHORTEST_PATIENCE_SECONDS)
        self._bench.patience = min(patience, defaults.HANG_SECONDS)
        kind = InvariantTuner if self.options.batch_invariant else Tuner
        with turn_on(self._worker.uuid, self._deadline):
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
            self._failure = str(reason)

    def wants_more_time(self) -> bool:
        """It ran into the end of its share, and not into the deadline."""
        return self.tuner is not None and self.tuner.cut_short and not self.tuner.search.late

    def notes(self) -> list[str]:
        layers = ", ".join(self.job.layers())
        site = f"{layers or self.job.problem.name} {self.job.problem}".strip()
        if self.pick is None or self.tuner is None:
            return [f"No pick for {site}: {self._failure}."]
        notes = [
            f"{candidate.id} crashed on {site}: {candidate.detail}."
            for candidate in self.tuner.search.results()
            if candidate.status == Status.CRASHED
        ]
        if troubles := " and ".join(self._bench.troubles):
            again = "The next tune repeats it."
            notes.insert(0, f"The search for {site} is unfinished, since {troubles}. {again}")
        return notes
