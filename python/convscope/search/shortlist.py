"""What one problem's search says about the same convolution with no bias, or in the other layout.

A bias adds much the same time to all the algorithms of a kind, and so do the transposes around
cuDNN's engines in the other layout. So the order within each kind carries over, and only its
leaders are timed again. No time carries over: each pick has its own times, and its own check.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from convscope.results.candidates import Candidate
from convscope.values.ids import NATIVE, AlgorithmId
from convscope.values.problem import Problem
from convscope.values.routes import ROUTES, Trait, has_trait, routes_with
from convscope.values.words import Status

# Of each kind, this many are timed again, if they came this near its best. Probes are noisy.
MOST_LEADERS, NEAR_BEST = 3, 1.1
# A kind may have owed this much of its time to the bias, which some add for nothing.
WITHIN_REACH = 2.0
# An engine this far behind is not tried with other knobs either.
FAR_BEHIND = 1.3

Times = dict[AlgorithmId, float]  # infinite for one that failed


@dataclass(frozen=True)
class Shortlist:
    leaders: tuple[AlgorithmId, ...] = ()
    # Algorithms, and engines with any knobs, that need no second trial.
    losers: frozenset[AlgorithmId] = frozenset()
    losing_engines: frozenset[int] = frozenset()
    settled_routes: frozenset[str] = frozenset()  # nothing of them but their leaders

    def rules_out(self, algorithm: AlgorithmId) -> bool:
        return algorithm not in self.leaders and (
            algorithm in self.losers
            or algorithm.engine in self.losing_engines
            or algorithm.route in self.settled_routes
        )


def _leaders(times: Times, within_us: float = math.inf) -> list[AlgorithmId]:
    ranked = sorted((a for a in times if times[a] < within_us), key=times.__getitem__)
    return [a for a in ranked[:MOST_LEADERS] if times[a] <= NEAR_BEST * times[ranked[0]]]


def _bare(algorithm: AlgorithmId) -> AlgorithmId:
    return algorithm.inner if algorithm.inner and has_trait(algorithm, Trait.BIAS) else algorithm


def _shortlist(leaders: Iterable[AlgorithmId], tried: Times, routes: Iterable[str]) -> Shortlist:
    engines = {algorithm: us for algorithm, us in tried.items() if algorithm.is_cudnn}
    bar = FAR_BEHIND * min(engines.values(), default=0)
    ran = {algorithm.engine for algorithm, us in engines.items() if us < math.inf}
    near = {algorithm.engine for algorithm, us in engines.items() if us <= bar}
    losing = frozenset(engine for engine in ran - near if engine is not None)
    return Shortlist(tuple(dict.fromkeys(leaders)), frozenset(tried), losing, frozenset(routes))


@dataclass
class SearchTimes:
    """What is kept of a finished search."""

    problem: Problem
    winner: AlgorithmId  # which need not be the fastest, since others may be unfit
    # By outermost route. The rest are under "cudnn" and "native".
    kinds: dict[str, Times] = field(default_factory=lambda: defaultdict(dict))

    @classmethod
    def of(
        cls, problem: Problem, winner: AlgorithmId, candidates: Iterable[Candidate]
    ) -> SearchTimes:
        found = cls(problem, winner)
        for c in (c for c in candidates if c.id and c.status != Status.LISTED):
            time_us = c.time_us if c.status == Status.OK and c.time_us else math.inf
            found.kinds["cudnn" if c.id.is_cudnn else c.id.route or c.id][c.id] = time_us
        return found

    def shortlist_for(self, form: Problem) -> Shortlist:
        same_layout = form.layout == self.problem.layout
        return self._without_bias() if same_layout else self._in_other_layout()

    def _without_bias(self) -> Shortlist:
        best_us = min((us for times in self.kinds.values() for us in times.values()), default=0)
        leaders = [self.winner, *_leaders(self.kinds["cudnn"])]
        for times in self.kinds.values():
            leaders += _leaders(times, WITHIN_REACH * best_us)
        return _shortlist(map(_bare, leaders), self.kinds["cudnn"] | self.kinds[NATIVE], ROUTES)

    def _in_other_layout(self) -> Shortlist:
        """Our own kernels differ with the layout, so they are all searched anew."""
        route = routes_with(Trait.OTHER_LAYOUT)[0]
        there = {a.inner: us for a, us in self.kinds[route.name].items() if a.inner}
        if not (leaders := _leaders(there)):
            return Shortlist()
        # The way back can pay only if cuDNN was faster here than there, transposes and all.
        back = _leaders(self.kinds["cudnn"], there[leaders[0]])[:1]
        leaders += [AlgorithmId(f"{route.id}/{engine}") for engine in back]
        if self.winner.route == route.name and self.winner.inner:
            leaders.append(self.winner.inner)
        return _shortlist(leaders, there, [route.name])
