"""The order in which candidates get their turn."""

from __future__ import annotations

import time

from convscope.bench.protocol import Failed, OutOfTime
from convscope.progress import progress
from convscope.results.candidates import Candidate, Candidates
from convscope.search.search import Search, time_of
from convscope.values.ids import NATIVE
from convscope.values.words import Note, Status

# A route's other engines or configurations are tried only if its first comes this near the lead.
ROUTE_PROMISE = 1.6
# Where they run among cuDNN's ranks. The native kernel loops over samples, and can take seconds.
ROUTE_PLACE, NATIVE_PLACE = 1, 12
LEGACY_FIND_WORKSPACE = 4 * 2**30


def is_promising(candidate: Candidate, search: Search) -> bool:
    """False for a route that has been timed, in another form, far behind the lead."""
    if not candidate.id.route:
        return True
    ranked = search.ranked()
    tried = [c for c in ranked if c.id.route == candidate.id.route]
    if tried and Note.RUNTIME_COMPILED in candidate.notes:
        return False  # a second inner engine is not worth compiling
    return not tried or time_of(tried[0]) <= ROUTE_PROMISE * time_of(ranked[0])


def _running_order(listed: Candidates) -> list[Candidate]:
    """The likeliest winners first, in case time runs out. Engines that cuDNN compiles go last."""
    return sorted(
        listed,
        key=lambda c: (
            c.id != listed.predicted,
            Note.RUNTIME_COMPILED in c.notes and c.id.innermost.is_cudnn,
            min(c.ranks.values(), default=NATIVE_PLACE if c.id == NATIVE else ROUTE_PLACE),
        ),
    )


def _excuse(candidate: Candidate, search: Search, deadline: float) -> Failed | None:
    if not candidate.allowed:
        return Failed(Status.SKIPPED, candidate.reason or "it is not allowed")
    if time.monotonic() > deadline:
        return OutOfTime()
    if search.engine_has_hung(candidate.id):
        return Failed(Status.SKIPPED, f"{candidate.id.without_knobs} hung with other knobs")
    if not is_promising(candidate, search):
        return Failed(Status.SKIPPED, "this route was tried in another form")
    return None


def measure_listed(search: Search, listed: Candidates, deadline: float) -> None:
    search.know(listed)
    for candidate in progress(_running_order(listed), "Timing"):
        if candidate.status != Status.LISTED:
            continue
        if excuse := _excuse(candidate, search, deadline):
            search.mark(candidate, excuse)
        else:
            search.measure(candidate.id)


def legacy_find(search: Search) -> Candidate | None:
    """The pick of cudnnFind*AlgorithmEx, measured. Raises Failed."""
    limit = LEGACY_FIND_WORKSPACE if search.max_workspace is None else search.max_workspace
    pick = None
    for found in search.bench.legacy_find(workspace=limit):
        known = search.candidates.get(found.id)
        if pick is None and (known is None or known.allowed):
            known = search.measure(found.id)
            # The find call knows nothing of the determinism setting.
            pick = known if known.status != Status.REFUSED else None
        if known and known.legacy_find_us is None:
            known.legacy_find_us = found.cudnn_us
    return pick
