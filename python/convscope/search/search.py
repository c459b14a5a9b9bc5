"""Building, checking, timing and ranking candidates: the logic that find, compare and tune share.

It knows the GPU only through `Bench.call`, so it can be tested on made-up timings.
"""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from convscope.bench.protocol import LONGEST_RUN_US, OUT_OF_TIME, Failed
from convscope.values import ids
from convscope.values.candidates import Candidate
from convscope.values.units import show_bytes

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

FULL_SAMPLES, FULL_BUDGET_US = 31, 10_000
# A long wait for a first run may be a library loading, or another process. Up to this length,
# a full measurement runs it again before believing it.
LONGEST_FLUKE_US = 5e6

STATUS_ORDER = ("ok", "wrong", "crashed", "hung", "skipped", "refused", "listed")


class BenchLike(Protocol):
    def call(self, operation: str, **arguments: Any) -> Any: ...


def time_of(candidate: Candidate) -> float:
    return candidate.time_us if candidate.time_us is not None else float("inf")


def beats(a: Candidate, b: Candidate) -> bool:
    """Whether `a` is faster by more than the noise."""
    noise = max(TIE_FRACTION * time_of(a), ((a.spread_us or 0) + (b.spread_us or 0)) / 2)
    return time_of(b) - time_of(a) > noise


class Search:
    def __init__(
        self, bench: BenchLike, max_workspace: int | None = None, cold: bool = False
    ) -> None:
        self.bench = bench
        self.max_workspace = max_workspace
        self.cold = cold
        self.candidates: dict[str, Candidate] = {}

    def know(self, candidates: Iterable[Candidate]) -> None:
        for candidate in candidates:
            self.candidates.setdefault(candidate.id, candidate)

    @contextlib.contextmanager
    def _failures_marked_on(self, candidate: Candidate) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            candidate.status, candidate.detail = failure.status, failure.detail
            candidate.time_us = candidate.spread_us = candidate.host_us = None

    def build(self, selector: str) -> Candidate:
        """An empty selector stands for the first choice of PyTorch's heuristic mode."""
        try:
            built = self.bench.call("build", selector=selector)
        except Failed as failure:
            candidate = self.candidates.setdefault(selector, Candidate(selector))
            candidate.status, candidate.detail = failure.status, failure.detail
            return candidate
        unlisted = Candidate(built["id"], reason="none of cuDNN's lists has it")
        candidate = self.candidates.setdefault(built["id"], unlisted)
        candidate.notes = tuple(built["notes"])
        if built["workspace"] is not None:
            candidate.workspace = built["workspace"]
        return candidate

    def _keep_to_workspace_limit(self, candidate: Candidate) -> None:
        if self.max_workspace is None:
            return
        if candidate.workspace is None:
            candidate.workspace = self.bench.call("memory", algorithm=candidate.id)
        if (candidate.workspace or 0) > self.max_workspace:
            raise Failed("skipped", f"over the workspace limit of {show_bytes(self.max_workspace)}")

    def _time(self, candidate: Candidate, samples: int, budget_us: float, **limits: float) -> Any:
        return self.bench.call(
            "time",
            algorithm=candidate.id,
            samples=samples,
            budget_us=budget_us,
            cold=self.cold,
            estimate_us=candidate.time_us or 0,
            **limits,
        )

    @staticmethod
    def _store(candidate: Candidate, timings: list[dict[str, Any]]) -> None:
        samples = [sample for timing in timings for sample in timing["samples_us"]]
        low, _, high = (
            statistics.quantiles(samples, method="inclusive") if samples[1:] else (0, 0, 0)
        )
        candidate.time_us = round(statistics.median(samples), 3)
        candidate.spread_us = round(high - low, 3)
        candidate.host_us = round(statistics.median(t["host_us"] for t in timings), 2) or None
        candidate.samples = len(samples)

    def probe(self, selector: str) -> Candidate:
        """Builds it and takes a quick time, with no check of its result."""
        candidate = self.build(selector)
        if candidate.status != "listed":
            return candidate
        lead = min(map(time_of, self.ranked()), default=LONGEST_RUN_US)
        give_up = min(max(LOSER_FACTOR * lead, SHORTEST_GIVE_UP_US), LONGEST_RUN_US)
        with self._failures_marked_on(candidate):
            self._keep_to_workspace_limit(candidate)
            contender = CONTENDER_FACTOR * lead + CONTENDER_MARGIN_US
            timing = self._time(candidate, 2, 600, give_up_us=give_up, lose_interest_us=contender)
            self._store(candidate, [timing])
            candidate.status = "ok"
        return candidate

    def measure(self, selector: str) -> Candidate:
        """Builds it, times it in full and checks its result."""
        candidate = self.build(selector)
        if candidate.detail == OUT_OF_TIME:  # passed over earlier, and now asked for by name
            candidate.status, candidate.detail = "listed", None
        if candidate.status != "listed":
            return candidate
        with self._failures_marked_on(candidate):
            self._keep_to_workspace_limit(candidate)
            timing = self._time(candidate, FULL_SAMPLES, FULL_BUDGET_US)
            if not timing["host_us"] and timing["samples_us"][0] < LONGEST_FLUKE_US:
                timing = self._time(candidate, FULL_SAMPLES, FULL_BUDGET_US)
            self._store(candidate, [timing])
            candidate.status = "ok"
        self.verify(candidate)
        return candidate

    def verify(self, candidate: Candidate) -> bool:
        if candidate.status == "ok" and candidate.error is None:
            with self._failures_marked_on(candidate):
                verdict = self.bench.call("check", algorithm=candidate.id)
                candidate.error = verdict["error"]
                if verdict["fault"]:
                    candidate.status, candidate.detail = "wrong", verdict["fault"]
                elif candidate.workspace is None and not ids.AlgorithmId(candidate.id).is_cudnn:
                    candidate.workspace = self.bench.call("memory", algorithm=candidate.id)
        return candidate.status == "ok"

    def retime(self, candidates: Iterable[Candidate], rounds: int = 3, samples: int = 5) -> None:
        """Replaces their times with fresh ones, taken in turns so that drift hits all alike."""
        field = [c for c in {c.id: c for c in candidates}.values() if time_of(c) < LONGEST_RUN_US]
        timings: dict[str, list[dict[str, Any]]] = {c.id: [] for c in field}
        for turn in range(rounds):
            for candidate in field[:: -1 if turn % 2 else 1]:
                if candidate.time_us is not None:
                    with self._failures_marked_on(candidate):
                        timing = self._time(candidate, samples, 1000 * samples)
                        timings[candidate.id].append(timing)
        for candidate in field:
            if candidate.time_us is not None:
                self._store(candidate, timings[candidate.id])

    def retime_afresh(self, candidates: Iterable[Candidate]) -> None:
        """On new tensors and new plans, which can move some times by a few percent."""
        with contextlib.suppress(Failed):  # then the timing fails too, and says why
            self.bench.call("release")
        self.retime(candidates, rounds=4)

    def engine_has_hung(self, algorithm: str) -> bool:
        """With these knobs or any others."""
        engine = ids.AlgorithmId(algorithm).without_knobs
        return any(
            c.status == "hung" and ids.AlgorithmId(c.id).without_knobs == engine
            for c in self.candidates.values()
        )

    def ranked(self, cudnn: bool | None = None) -> list[Candidate]:
        """Those that ran and are not known to be wrong, fastest first: all, or of one kind."""
        sound = [c for c in self.candidates.values() if c.status == "ok"]
        return sorted(
            (c for c in sound if cudnn in (None, ids.AlgorithmId(c.id).is_cudnn)), key=time_of
        )

    def finalists(self, cudnn: bool | None = None) -> list[Candidate]:
        ranked = self.ranked(cudnn)[:MOST_FINALISTS]
        return [c for c in ranked if time_of(c) <= (1 + FINALIST_FRACTION) * time_of(ranked[0])]

    def results(self) -> list[Candidate]:
        """Everything, fastest first, with ties marked."""
        ranked = self.ranked()
        for candidate in ranked[1:]:
            candidate.tied = not beats(ranked[0], candidate)
            ranked[0].tied |= candidate.tied
        return sorted(
            self.candidates.values(), key=lambda c: (STATUS_ORDER.index(c.status), time_of(c))
        )
