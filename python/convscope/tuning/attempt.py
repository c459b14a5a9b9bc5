"""One problem's search in the worker, which can go on from where its share of time ended."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

from convscope.bench.client import Worker
from convscope.bench.protocol import Failed, OutOfTime
from convscope.bench.remote import RemoteBench
from convscope.bench.turns import turn_on
from convscope.picks.file import Pick
from convscope.results.problem_files import Job
from convscope.search.efforts import Options
from convscope.search.invariant import InvariantTuner
from convscope.search.shortlist import SearchTimes, Shortlist
from convscope.search.tuner import NoPick, Tuner
from convscope.values import defaults
from convscope.values.words import Status

T = TypeVar("T")

# The rest of a share is for the finalists and the check.
SEARCH_FRACTION = 0.7
# One candidate may take this much of a share before it counts as hung.
PATIENCE_FRACTION, SHORTEST_PATIENCE_SECONDS = 0.2, 3.0


class Disturbed(Exception):
    """Something else ran during a turn, so the times taken in it are worthless."""


class Device(Protocol):
    """Where candidates are timed, and when."""

    worker: Worker
    deadline: float  # on time.monotonic; a wait for a turn may move it
    patience: float  # the most seconds that one request may take

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Benches are made and used within one. It may raise Disturbed."""

    def bench(self, job: Job) -> RemoteBench: ...


@dataclass
class SharedDevice:
    """tune's: it takes turns with other processes, and has a budget."""

    worker: Worker
    deadline: float
    patience: float = defaults.HANG_SECONDS

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """The wait is another process's time, and moves the deadline."""
        asked_at, was_ready = time.monotonic(), self.worker.is_ready()
        with turn_on(self.worker.uuid):
            if was_ready:  # and may have left, idle, during the wait
                self.worker.ensure_running()
            self.deadline += time.monotonic() - asked_at
            yield

    def bench(self, job: Job) -> RemoteBench:
        return RemoteBench(self.worker, job)


class Attempt:
    def __init__(self, job: Job, options: Options) -> None:
        self.job, self.options = job, options
        self.bench: RemoteBench | None = None
        self.tuner: Tuner | None = None
        self.pick: Pick | None = None
        self.failure: Exception | None = None
        self.shortlist: Shortlist | None = None  # from the search of the job's eager form

    def start_over(self) -> None:
        self.bench = self.tuner = None

    def _in_turn(self, device: Device, seconds: float, work: Callable[[Tuner], T]) -> T | None:
        kind = InvariantTuner if self.options.batch_invariant else Tuner
        patience = max(PATIENCE_FRACTION * seconds, SHORTEST_PATIENCE_SECONDS)
        while True:
            try:
                if time.monotonic() >= device.deadline:
                    raise OutOfTime
                with device.turn():
                    bench = self.bench = self.bench or device.bench(self.job)
                    bench.patience, bench.deadline = min(patience, device.patience), device.deadline
                    stop_at = time.monotonic() + SEARCH_FRACTION * seconds
                    self.tuner = self.tuner or kind.on(
                        bench, self.job, self.options, self.shortlist
                    )
                    self.tuner.stop_at = stop_at
                    return work(self.tuner)
            except Disturbed:
                self.start_over()
            except (NoPick, Failed) as reason:
                self.failure = reason.with_traceback(None)
                return None

    def time_baseline(self, device: Device, seconds: float) -> float | None:
        """Microseconds of PyTorch's pick, or at least so many if it hung. None if it cannot run."""
        baseline = self._in_turn(device, seconds, Tuner.time_baseline)
        if baseline and self.bench and baseline.status == Status.HUNG:
            return 1e6 * self.bench.patience
        return baseline.time_us if baseline else None

    def go_on(self, device: Device, seconds: float) -> None:
        if not self.pick or self.wants_more_time():
            self.pick = self._in_turn(device, seconds, lambda tuner: tuner.run()) or self.pick

    def wants_more_time(self) -> bool:
        """It ran into the end of its share, and not into the deadline."""
        return self.tuner is not None and self.tuner.cut_short and not self.tuner.search.late

    def ran_out_of_time(self) -> bool:
        cut = self.tuner is not None and (self.tuner.cut_short or bool(self.tuner.search.late))
        return cut or isinstance(self.failure, OutOfTime)

    def search_times(self) -> SearchTimes | None:
        """None unless the search was whole."""
        tuner = self.tuner
        if not tuner or not tuner.winner or self.ran_out_of_time() or tuner.search.bench.troubles:
            return None
        return SearchTimes.of(self.job.problem, tuner.winner.id, tuner.search.candidates.values())

    def notes(self) -> list[str]:
        layers = ", ".join(self.job.layers())
        site = f"{layers or self.job.problem.name} {self.job.problem}".strip()
        if self.pick is None or self.tuner is None:
            return [] if self.ran_out_of_time() else [f"No pick for {site}: {self.failure}."]
        notes = [
            f"{candidate.id} crashed on {site}: {candidate.detail}."
            for candidate in self.tuner.search.results()
            if candidate.status == Status.CRASHED
        ]
        if troubles := " and ".join(self.tuner.search.bench.troubles):
            again = "The next tune repeats it."
            notes.insert(0, f"The search for {site} is unfinished, since {troubles}. {again}")
        return notes
