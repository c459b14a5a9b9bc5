"""The order in which candidates get their turn."""

from __future__ import annotations

import time

from convscope.bench.protocol import OUT_OF_TIME
from convscope.progress import progress
from convscope.search.search import Search, time_of
from convscope.values import ids
from convscope.values.candidates import Candidate, Candidates

# A route's other inner engines are tried only if its first comes this near the lead.
ROUTE_PROMISE = 1.6
# Where they run among cuDNN's ranks. The native kernel loops over samples, and can take seconds.
ROUTE_PLACE, NATIVE_PLACE = 1, 12


def route_of(candidate: Candidate) -> str:
    return candidate.id.partition("/")[0]


def is_promising(candidate: Candidate, search: Search) -> bool:
    """False for a route that has been timed, with another inner engine, far behind the lead."""
    if "/" not in candidate.id:
        return True
    ranked = search.ranked()
    tried = [c for c in ranked if route_of(c) == route_of(candidate)]
    if tried and "runtime_compiled" in candidate.notes:
        return False  # a second inner engine is not worth compiling
    return not tried or time_of(tried[0]) <= ROUTE_PROMISE * time_of(ranked[0])


def _running_order(listed: Candidates) -> list[Candidate]:
    """The likeliest winners first, in case time runs out. Engines that cuDNN compiles go last."""
    return sorted(
        listed,
        key=lambda c: (
            c.id != listed.predicted,
            "runtime_compiled" in c.notes and (ids.AlgorithmId(c.id).is_cudnn or "/" in c.id),
            min(c.ranks.values(), default=NATIVE_PLACE if c.id == ids.NATIVE else ROUTE_PLACE),
        ),
    )


def measure_listed(search: Search, listed: Candidates, deadline: float) -> None:
    search.know(listed)
    for candidate in progress(_running_order(listed), "Timing"):
        if candidate.status != "listed":
            continue
        if not candidate.allowed:
            excuse = candidate.reason
        elif time.monotonic() > deadline:
            excuse = OUT_OF_TIME
        elif search.engine_has_hung(candidate.id):
            excuse = f"{ids.AlgorithmId(candidate.id).without_knobs} hung with other knobs"
        elif not is_promising(candidate, search):
            excuse = "this route was tried with another engine"
        else:
            search.measure(candidate.id)
            continue
        candidate.status, candidate.detail = "skipped", excuse
