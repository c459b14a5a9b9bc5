"""Building, checking, timing and ranking candidates, for find, compare and tune."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterable, Iterator

from convscope.bench.protocol import (
    LONGEST_RUN_US,
    Bench,
    CheckReply,
    Failed,
    OutOfTime,
    Sampling,
    Timing,
)
from convscope.native.neighbours import BUSY, BUSY_NOTE
from convscope.results.candidates import Candidate
from convscope.values.ids import AlgorithmId, Selector
from convscope.values.units import show_bytes
from convscope.values.words import Status

# Repeated timings of one candidate differ by about this much, whatever their spread says.
TIE_FRACTION = 0.01
# Those this near the lead are timed again, since one sitting can be that far off.
FINALIST_FRACTION = 0.06
MOST_FINALISTS = 5
# A first run this many times the best so far marks a loser, which is not run again.
LOSER_FACTOR = 5.0
# Below this, the wait for a first run says more about the host than about the candidate.
SHORTEST_GIVE_UP_US = 1000.0
# A single launch reads a few us long, for its events. Within this of the lead, it gets samples.
CONTENDER_FACTOR, CONTENDER_MARGIN_US = 1.12, 4.0

PROBE_SAMPLES, PROBE_BUDGET_US = 2, 600
FULL_SAMPLES, FULL_BUDGET_US = 31, 10_000
BUDGET_FOR_A_SAMPLE_US = 1000  # when finalists are timed again
# A long wait for a first run may be a library loading, or another process. Up to this length,
# a full measurement runs it again before believing it.
LONGEST_FLUKE_US = 5e6


def time_of(candidate: Candidate) -> float:
    return candidate.time_us if candidate.time_us is not None else float("inf")


def beats(a: Candidate, b: Candidate) -> bool:
    """Whether `a` is faster by more than the noise."""
    noise = max(TIE_FRACTION * time_of(a), ((a.spread_us or 0) + (b.spread_us or 0)) / 2)
    return time_of(b) - time_of(a) > noise


def _store(candidate: Candidate, timings: list[Timing]) -> None:
    samples = [sample for timing in timings for sample in timing.samples_us]
    low, _, high = statistics.quantiles(samples, method="inclusive") if samples[1:] else (0, 0, 0)
    candidate.time_us = round(statistics.median(samples), 3)
    candidate.spread_us = round(high - low, 3)
    candidate.host_us = round(statistics.median(t.host_us for t in timings), 2) or None
    candidate.samples = len(samples)


class Search:
    def __init__(
        self,
        bench: Bench,
        max_workspace: int | None = None,
        cold: bool = False,
        *,
        saved_call: str | None = None,
    ) -> None:
        """`saved_call` is a file of a job's tensors, on which each result must be right too."""
        self.saved_call = saved_call
        self.bench = bench
        self.max_workspace = max_workspace
        self.cold = cold
        self.candidates: dict[AlgorithmId, Candidate] = {}
        self.late: set[AlgorithmId] = set()  # skipped only because time ran out

    def know(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            self.candidates.setdefault(candidate.id, candidate)

    def mark(self, candidate: Candidate, failure: Failed) -> None:
        candidate.status, candidate.detail = failure.status, failure.detail
        candidate.time_us = candidate.spread_us = candidate.host_us = None
        if isinstance(failure, OutOfTime):
            self.late.add(candidate.id)

    @contextlib.contextmanager
    def _failures_marked_on(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self.mark(candidate, failure)

    def build(self, selector: Selector | AlgorithmId) -> Candidate:
        try:
            built = self.bench.build(selector=Selector(selector))
        except Failed as failure:
            unbuilt = AlgorithmId(selector)
            candidate = self.candidates.setdefault(unbuilt, Candidate(unbuilt))
            self.mark(candidate, failure)
            return candidate
        unlisted = Candidate(built.id, reason="none of cuDNN's lists has it")
        candidate = self.candidates.setdefault(built.id, unlisted)
        if candidate.error is None:  # or it would lose what the check has added
            candidate.notes = built.notes
        if built.workspace is not None:
            candidate.workspace = built.workspace
        return candidate

    def _keep_to_workspace_limit(self, candidate: Candidate) -> None:
        if self.max_workspace is None:
            return
        if candidate.workspace is None:
            candidate.workspace = self.bench.memory(algorithm=candidate.id)
        if (candidate.workspace or 0) > self.max_workspace:
            limit = show_bytes(self.max_workspace)
            raise Failed(Status.SKIPPED, f"over the workspace limit of {limit}")

    def _time(self, candidate: Candidate, samples: int, budget_us: float) -> Timing:
        sampling = Sampling(samples, budget_us, self.cold, estimate_us=candidate.time_us or 0)
        return self.bench.time(algorithm=candidate.id, sampling=sampling)

    def probe(self, selector: Selector | AlgorithmId) -> Candidate:
        """Builds it and takes a quick time, with no check of its result."""
        candidate = self.build(selector)
        if candidate.status != Status.LISTED:
            return candidate
        lead = min(map(time_of, self.ranked()), default=LONGEST_RUN_US)
        sampling = Sampling(
            samples=PROBE_SAMPLES,
            budget_us=PROBE_BUDGET_US,
            cold=self.cold,
            give_up_us=min(max(LOSER_FACTOR * lead, SHORTEST_GIVE_UP_US), LONGEST_RUN_US),
            lose_interest_us=CONTENDER_FACTOR * lead + CONTENDER_MARGIN_US,
        )
        with self._failures_marked_on(candidate):
            self._keep_to_workspace_limit(candidate)
            _store(candidate, [self.bench.time(algorithm=candidate.id, sampling=sampling)])
            candidate.status = Status.OK
        return candidate

    def measure(self, selector: Selector | AlgorithmId) -> Candidate:
        """Builds it, times it in full and checks its result."""
        candidate = self.build(selector)
        if candidate.id in self.late:  # passed over earlier, and now asked for by name
            self.late.remove(candidate.id)
            candidate.status, candidate.detail = Status.LISTED, None
        if candidate.status != Status.LISTED:
            return candidate
        with self._failures_marked_on(candidate):
            self._keep_to_workspace_limit(candidate)
            timing = self._time(candidate, FULL_SAMPLES, FULL_BUDGET_US)
            if not timing.host_us and timing.samples_us[0] < LONGEST_FLUKE_US:
                timing = self._time(candidate, FULL_SAMPLES, FULL_BUDGET_US)
            _store(candidate, [timing])
            candidate.status = Status.OK
        self.verify(candidate)
        return candidate

    def verify(self, candidate: Candidate) -> bool:
        """Whether it ran and its result is right. It is checked the first time that is asked."""
        if candidate.status == Status.OK and candidate.error is None:
            with self._failures_marked_on(candidate):
                verdict = self.bench.check(algorithm=candidate.id)
                candidate.notes += verdict.notes
                if self.saved_call:
                    real = self.bench.replay(algorithm=candidate.id, path=self.saved_call)
                    fault = f"on the saved tensors {real.fault}" if real.fault else verdict.fault
                    verdict = CheckReply(real.error, fault)
                candidate.error = verdict.error
                if verdict.fault:
                    candidate.status, candidate.detail = Status.WRONG, verdict.fault
                elif candidate.workspace is None and not candidate.id.is_cudnn:
                    candidate.workspace = self.bench.memory(algorithm=candidate.id)
        return candidate.status == Status.OK

    def retime(self, candidates: Iterable[Candidate], *, rounds: int, samples: int) -> None:
        """Replaces their times with fresh ones, taken in turns so that drift hits all alike."""
        field = [c for c in {c.id: c for c in candidates}.values() if time_of(c) < LONGEST_RUN_US]
        timings: dict[AlgorithmId, list[Timing]] = {c.id: [] for c in field}
        for turn in range(rounds):
            for candidate in field[:: -1 if turn % 2 else 1]:
                if candidate.time_us is not None:
                    with self._failures_marked_on(candidate):
                        timing = self._time(candidate, samples, BUDGET_FOR_A_SAMPLE_US * samples)
                        timings[candidate.id].append(timing)
        for candidate in field:
            if candidate.time_us is not None:
                _store(candidate, timings[candidate.id])

    def engine_has_hung(self, algorithm: AlgorithmId) -> bool:
        """With these knobs or any others."""
        hung = (c.id for c in self.candidates.values() if c.status == Status.HUNG)
        return any(other.without_knobs == algorithm.without_knobs for other in hung)

    def ranked(self, cudnn: bool | None = None) -> list[Candidate]:
        """Those that ran and are not known to be wrong, fastest first: all, or of one kind."""
        sound = [c for c in self.candidates.values() if c.status == Status.OK]
        return sorted((c for c in sound if cudnn is None or c.id.is_cudnn == cudnn), key=time_of)

    def finalists(self, cudnn: bool | None = None) -> list[Candidate]:
        ranked = self.ranked(cudnn)[:MOST_FINALISTS]
        return [c for c in ranked if time_of(c) <= (1 + FINALIST_FRACTION) * time_of(ranked[0])]

    def results(self) -> list[Candidate]:
        """Everything, fastest first, with ties marked."""
        ranked = self.ranked()
        for candidate in ranked[1:]:
            candidate.tied = not beats(ranked[0], candidate)
            ranked[0].tied |= candidate.tied
        order = list(Status)
        return sorted(self.candidates.values(), key=lambda c: (order.index(c.status), time_of(c)))

    def remarks(self) -> list[str]:
        """On anything that may have left the results incomplete or unsound."""
        return [
            BUSY_NOTE if trouble == BUSY else f"Some results may be missing, since {trouble}."
            for trouble in self.bench.troubles
        ]
