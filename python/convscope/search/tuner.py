"""Chooses one problem's algorithm, building as few plans as it can."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

from convscope.bench.protocol import OUT_OF_TIME, Failed
from convscope.search.order import is_promising
from convscope.search.search import Search, beats, time_of
from convscope.values import ids
from convscope.values.candidates import Candidate, Candidates
from convscope.values.picks import Pick
from convscope.values.problem import is_depthwise

EFFORTS = ("normal", "high", "max")
# The normal effort tries everything this far down cuDNN's lists, which covers PyTorch's ten.
# Further down it tries each new engine once, and other knobs for the engines near the lead.
FULL_DEPTH, KNOB_DEPTH, NEAR_LEAD = 12, 24, 1.3
# Compiling takes about a second, so it goes no further for these than PyTorch's autotuner does.
COMPILED_DEPTH = 10
# On a depthwise problem cuDNN's general engines take up to seconds a run. Where the direct route is
# this far ahead of PyTorch's pick, only the first few, which are made for such problems, are tried.
DIRECT_LEAD, DEPTHWISE_DEPTH = 1.25, 3
# A lead over PyTorch's pick that is under this must show twice: the best of many is often lucky.
SURE_LEAD = 1.08
KNOB_SEARCH_ENGINES = 3
VALUES_PER_KNOB = 24
INDEX_LIMIT = 2**31
UNFINISHED = " unfinished"


@dataclass(frozen=True)
class Options:
    effort: str = "normal"
    max_workspace: int | None = None
    routes: bool = True
    allow_nan_spread: bool = False
    cuda_graphs: bool = False

    def __str__(self) -> str:
        """A pick's `source`: a tune with the same text need not be repeated."""
        flags = {
            "cudnn-only": not self.routes,
            "allow-nan-spread": self.allow_nan_spread,
            "cuda-graphs": self.cuda_graphs,
        }
        words = [f"tune effort={self.effort}", *(name for name, on in flags.items() if on)]
        return " ".join(
            words + [f"max-workspace={self.max_workspace}"] * (self.max_workspace is not None)
        )


def sources_from(options: Options, least_effort: str) -> set[str]:
    """The sources of finished picks with these options, at this effort or more."""
    return {str(replace(options, effort=e)) for e in EFFORTS[EFFORTS.index(least_effort) :]}


class Tuner:
    def __init__(
        self,
        search: Search,
        listed: Candidates,
        options: Options,
        stop_at: float,
        every_kind: bool = False,
    ) -> None:
        """With `every_kind` it looks for cuDNN's best engine even where a route is sure to win."""
        self.search = search
        self.listed = listed
        self.options = options
        self.stop_at = stop_at  # on time.monotonic; no candidate is started later
        self.every_kind = every_kind or options.effort != "normal"
        self.finished = True
        search.know(listed)

    def _permitted(self, candidate: Candidate) -> bool:
        if not candidate.allowed or "down_converts_inputs" in candidate.notes:
            return False
        return "spreads_nan_and_inf" not in candidate.notes or self.options.allow_nan_spread

    def _try(self, selector: str) -> Candidate | None:
        if self.search.engine_has_hung(selector):
            return None
        if time.monotonic() > self.stop_at:
            self.finished = False
            return None
        return self.search.probe(selector)

    def _worth_a_plan(self, candidate: Candidate, place: int) -> bool:
        if self.options.effort != "normal":
            return True
        if "runtime_compiled" in candidate.notes:
            return place <= COMPILED_DEPTH or not self.search.ranked(cudnn=True)
        ranked = self.search.ranked(cudnn=True)
        if not ranked or min(place, candidate.ranks.get("B", place)) <= FULL_DEPTH:
            return True
        if set(candidate.ranks) == {"fallback"}:
            return False
        kin = [
            c
            for c in ranked
            if ids.AlgorithmId(c.id).without_knobs == ids.AlgorithmId(candidate.id).without_knobs
        ]
        return not kin or (
            place <= KNOB_DEPTH and time_of(kin[0]) <= NEAR_LEAD * time_of(ranked[0])
        )

    def _engines(self) -> Iterator[Candidate]:
        """In PyTorch's order. Each is judged by the times of those before it."""
        engines = [c for c in self.listed if ids.AlgorithmId(c.id).is_cudnn and self._permitted(c)]
        for place, candidate in enumerate(engines, 1):
            if candidate.status == "listed" and self._worth_a_plan(candidate, place):
                yield candidate

    def _routes(self) -> Iterator[Candidate]:
        problem = self.listed.problem
        huge = max(map(math.prod, (problem.input, problem.output))) >= INDEX_LIMIT
        capped = self.options.max_workspace is not None
        for candidate in self.listed:
            if ids.AlgorithmId(candidate.id).is_cudnn or candidate.status != "listed":
                continue
            # Splitting adds copies and launches, so it pays only where the whole does not fit.
            if candidate.id.startswith("route:split") and not (
                huge or capped or self.options.effort != "normal"
            ):
                continue
            if (
                self.options.routes
                and self._permitted(candidate)
                and is_promising(candidate, self.search)
            ):
                yield candidate

    def _search_knobs(self) -> None:
        try:
            engines = {e["id"]: e for e in self.search.bench.call("engines") if not e["refusal"]}
        except Failed:
            return
        for name, engine in list(engines.items()):
            if engine["exclusion"]:
                del engines[name]
            elif not any(
                ids.AlgorithmId(known).without_knobs == name for known in self.search.candidates
            ):
                self._try(name)
        leaders: dict[str, Candidate] = {}
        for candidate in self.search.ranked():
            if (name := ids.AlgorithmId(candidate.id).without_knobs) in engines:
                leaders.setdefault(name, candidate)
        for name, leader in list(leaders.items())[:KNOB_SEARCH_ENGINES]:
            for knob in engines[name]["knobs"]:
                number, values = (
                    ids.AlgorithmId(leader.id).engine or 0,
                    ids.AlgorithmId(leader.id).knobs,
                )
                choices = range(knob["minimum"], knob["maximum"] + 1, max(knob["stride"], 1))
                for value in choices[:VALUES_PER_KNOB]:
                    tried = self._try(
                        ids.AlgorithmId.of_engine(number, values | {knob["type"]: value})
                    )
                    # A wrong result can be fast, and must not steer the search.
                    if tried and beats(tried, leader) and self.search.verify(tried):
                        leader = tried

    def _cost(self, candidate: Candidate) -> float:
        """In eager mode a call costs the slower of the GPU's work and the host's."""
        return max(time_of(candidate), 0 if self.options.cuda_graphs else candidate.host_us or 0)

    def _first_sound(self, candidates: list[Candidate]) -> Candidate | None:
        return next((c for c in sorted(candidates, key=time_of) if self.search.verify(c)), None)

    def _decide(self, baseline: Candidate | None) -> Candidate | None:
        search = self.search
        engines = search.finalists(cudnn=True)
        rivals = [*engines[:1], *([baseline] if baseline and baseline.status == "ok" else [])]
        bar = min(map(self._cost, rivals), default=math.inf)
        # Host times are noisy at this stage, so the bar is generous.
        routes = [c for c in search.ranked(cudnn=False) if self._cost(c) < 1.3 * bar][:3]
        field = [*engines, *routes, *rivals]
        if len({c.id for c in field}) > 1:
            search.retime(field, rounds=3, samples=3)

        winner = self._first_sound(engines) or self._first_sound(search.ranked(cudnn=True))
        if baseline and (not winner or not beats(winner, baseline)) and search.verify(baseline):
            winner = baseline
        for route in sorted(routes if winner else search.ranked(cudnn=False), key=self._cost):
            pays = not winner or (beats(route, winner) and self._cost(route) <= self._cost(winner))
            if pays and search.verify(route):
                return route
        return winner

    def _confirmed(self, winner: Candidate | None, baseline: Candidate | None) -> Candidate | None:
        if winner is None or baseline is None or winner is baseline or baseline.status != "ok":
            return winner
        if time_of(baseline) >= SURE_LEAD * time_of(winner) or time.monotonic() > self.stop_at:
            return winner
        self.search.retime_afresh([winner, baseline])
        if time_of(winner) >= time_of(baseline) and self.search.verify(baseline):
            return baseline
        return winner if winner.status == "ok" else None

    def _direct_is_far_ahead(self, baseline: Candidate) -> bool:
        depthwise = is_depthwise(self.listed.problem)
        if self.every_kind or not depthwise or all(c.id != ids.DIRECT for c in self._routes()):
            return False
        direct = self._try(ids.DIRECT)
        return (
            direct is not None
            and DIRECT_LEAD * self._cost(direct) <= self._cost(baseline)
            and self.search.verify(direct)
        )

    def _challengers(self, baseline: Candidate | None) -> Iterator[Candidate]:
        if baseline is None or baseline.status != "ok":
            # Where cuDNN's first choice fails, its others tend to be slow too.
            return chain(self._routes(), self._engines())
        if not self._direct_is_far_ahead(baseline):
            return chain(self._engines(), self._routes())
        engines = islice(self._engines(), DEPTHWISE_DEPTH if self.listed.backend == "cudnn" else 0)
        return chain(engines, (c for c in self._routes() if "fft" in c.notes and "/" not in c.id))

    def run(self) -> Pick | str:
        """The pick, or the reason why there is none."""
        baseline = self._try("" if self.listed.backend == "cudnn" else ids.NATIVE)
        for candidate in self._challengers(baseline):
            self._try(candidate.id)
        if self.options.effort == "max":
            self._search_knobs()

        winner = self._confirmed(self._decide(baseline), baseline)
        if winner is None:
            tried = self.search.results()
            reasons = [
                f"{c.id or 'the heuristic pick'} {c.status}: {c.detail}" for c in tried if c.detail
            ]
            return "; ".join(reasons[:3] or self.listed.notes or [OUT_OF_TIME])
        return Pick(
            self.listed.problem,
            winner.id,
            time_us=winner.time_us,
            heuristic=baseline.id or None if baseline else None,
            heuristic_us=baseline.time_us if baseline else None,
            source=str(self.options) + UNFINISHED * (not self.finished),
        )
