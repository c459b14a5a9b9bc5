"""Find: runs, checks and times the candidates for a problem."""

from __future__ import annotations

import time
from collections.abc import Iterable

from convscope.bench import client
from convscope.bench.protocol import OUT_OF_TIME, Failed
from convscope.bench.remote import Bench
from convscope.errors import InputError
from convscope.progress import progress
from convscope.search.order import measure_listed
from convscope.search.search import Search
from convscope.tasks import candidates as listing
from convscope.values import ids
from convscope.values.candidates import Candidate, Candidates
from convscope.values.problem import Problem
from convscope.values.units import parse_bytes, positive

TIME_LIMIT = 60.0
HANG_TIMEOUT = 30.0
ROUTE_ENGINES = 4  # inner engines listed for each route
LEGACY_FIND_WORKSPACE = 4 * 2**30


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
        named = [ids.Selector.parse(a) for a in (algorithms if several else [algorithms])]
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
