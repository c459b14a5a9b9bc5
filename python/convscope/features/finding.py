"""Find: runs, checks and times the candidates for a problem."""

from __future__ import annotations

import time
from collections.abc import Iterable

from convscope.errors import InputError
from convscope.features import listing
from convscope.features.progress import progress
from convscope.features.search import Search, time_of
from convscope.values import ids
from convscope.values.candidates import Candidate, Candidates
from convscope.values.problem import Problem
from convscope.values.units import parse_bytes, positive
from convscope.worker import client
from convscope.worker.bench import Bench
from convscope.worker.protocol import OUT_OF_TIME, Failed

TIME_LIMIT = 60.0
HANG_TIMEOUT = 30.0
ROUTE_ENGINES = 4  # inner engines listed for each route
# A route's other inner engines are tried only if its first comes this near the lead.
ROUTE_PROMISE = 1.6
# Where they run among cuDNN's ranks. The native kernel loops over samples, and can take seconds.
ROUTE_PLACE, NATIVE_PLACE = 1, 12
LEGACY_FIND_WORKSPACE = 4 * 2**30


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
            "runtime_compiled" in c.notes and (ids.is_cudnn(c.id) or "/" in c.id),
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
            excuse = f"{ids.engine_of(candidate.id)} hung with other knobs"
        elif not is_promising(candidate, search):
            excuse = "this route was tried with another engine"
        else:
            search.measure(candidate.id)
            continue
        candidate.status, candidate.detail = "skipped", excuse


def legacy_find(search: Search) -> Candidate | None:
    """The pick of cudnnFind*AlgorithmEx, measured. Raises Failed."""
    limit = LEGACY_FIND_WORKSPACE if search.max_workspace is None else search.max_workspace
    pick = None
    for found in search.bench.call("legacy_find", workspace=limit):
        known = search.candidates.get(found["id"])
        if pick is None and (known is None or known.allowed):
            known = search.measure(found["id"])
            # The find call knows nothing of the determinism setting.
            pick = known if known.status != "refused" else None
        if known and known.legacy_find_us is None:
            known.legacy_find_us = found["cudnn_us"]
    return pick


def find(
    problem: Problem,
    *,
    algorithms: str | Iterable[str] | None = None,
    device: object = None,
    cold: bool = False,
    time_limit: float = TIME_LIMIT,
    max_workspace: int | str | None = None,
    hang_timeout: float = HANG_TIMEOUT,
) -> Candidates:
    """Runs the candidates in a worker process, checks each result, and returns them fastest first.

    `algorithms` names the only ones to run, listed or not. `cold` evicts L2 before each launch.
    No candidate is started after `time_limit` seconds.
    """
    problem = listing.as_problem(problem)
    named = None
    if algorithms is not None:
        several = isinstance(algorithms, Iterable) and not isinstance(algorithms, str)
        named = [ids.normalise(a) for a in (algorithms if several else [algorithms])]
        if not named:
            raise InputError("algorithms is empty. Leave it out to run every candidate.")
    limit = parse_bytes(max_workspace)
    positive("time_limit", time_limit)
    positive("hang_timeout", hang_timeout)

    with client.borrow(device) as worker, worker.alone_on_device():
        deadline = time.monotonic() + time_limit
        bench = Bench(worker, problem, hang_timeout)
        search = Search(bench, limit, cold)
        try:
            result = listing.list_on(bench, route_engines=ROUTE_ENGINES)
        except Failed as failure:
            notes = [f"Listing failed: {failure.detail}"]
            result = Candidates(worker.environment, problem, "listed", notes=notes)
        if named is None:
            measure_listed(search, result, deadline)
            if worker.device != client.CPU and time.monotonic() < deadline:
                try:
                    legacy_find(search)
                except Failed as failure:
                    result.notes.append(f"cuDNN's legacy find call failed: {failure.detail}")
        else:
            _measure_named(search, result, named, deadline)
        search.retime(search.finalists(), rounds=5, samples=21)
    result.basis, result.candidates = "measured", search.results()
    result.notes += ["L2 was evicted before each launch."] * cold
    return result


def _measure_named(search: Search, listed: Candidates, named: list[str], deadline: float) -> None:
    search.know(listed)
    measured = []
    for selector in progress(named, "Timing"):
        if time.monotonic() < deadline:
            measured.append(search.measure(selector))
        else:
            measured.append(Candidate(selector, status="skipped", detail=OUT_OF_TIME))
    search.candidates = {c.id: c for c in reversed(measured)}
