"""Find: runs, checks and times the candidates for a problem."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from convscope.bench import client
from convscope.bench.protocol import Failed, OutOfTime
from convscope.bench.remote import timing_bench
from convscope.errors import InputError
from convscope.progress import progress
from convscope.results.candidates import Candidate, Candidates
from convscope.results.problem_files import Job
from convscope.rows.fault import Fault, is_fault
from convscope.rows.row import algorithm_label
from convscope.search.listing import list_on
from convscope.search.order import legacy_find, measure_listed
from convscope.search.search import Search
from convscope.values import defaults, files
from convscope.values.ids import Selector
from convscope.values.problem import Problem, runnable
from convscope.values.units import parse_bytes, positive
from convscope.values.words import Basis

# The leaders are timed again at the end, at more length than the rest.
FINAL_ROUNDS, FINAL_SAMPLES = 5, 21
COLD_NOTE = "L2 was evicted before each launch."


def _selectors(algorithms: str | Iterable[str]) -> list[Selector]:
    several = isinstance(algorithms, Iterable) and not isinstance(algorithms, str)
    named = [Selector.parse(name) for name in (algorithms if several else [algorithms])]
    if not named:
        raise InputError("algorithms is empty. Leave it out to run every candidate.")
    return named


def _measure_named(
    search: Search, listed: Candidates, named: list[Selector], deadline: float
) -> None:
    search.know(listed)
    measured = []
    for selector in progress(named, "Timing"):
        if time.monotonic() < deadline:
            measured.append(search.measure(selector))
        else:
            measured.append(Candidate(selector.pattern))
            search.mark(measured[-1], OutOfTime())
    search.candidates = {c.id: c for c in reversed(measured)}


def find(
    problem: Problem | files.PathLike,
    *,
    algorithms: str | Iterable[str] | None = None,
    device: object = None,
    cold: bool = False,
    time_limit: float = defaults.FIND_SECONDS,
    max_workspace: int | str | None = None,
    hang_timeout: float = defaults.HANG_SECONDS,
) -> Candidates:
    """Runs the candidates in a worker process, checks each result, and returns them fastest first.

    In place of a problem it takes what `record(save_fault=...)` saved, and checks on those tensors.
    `algorithms` names the only ones to run, listed or not. `cold` evicts L2 before each launch.
    No candidate is started after `time_limit` seconds.
    """
    fault = (
        Fault.open(problem)
        if isinstance(problem, str | os.PathLike) and is_fault(problem)
        else None
    )
    job = Job(fault.row.problem, rows=[fault.row]) if fault else Job(runnable(problem))
    if fault and device is None and fault.row.device == "cpu":
        device = "cpu"
    named = None if algorithms is None else _selectors(algorithms)
    limit = parse_bytes(max_workspace)
    positive("time_limit", time_limit)
    positive("hang_timeout", hang_timeout)

    with client.borrow(device) as worker, timing_bench(worker, job, hang_timeout) as bench:
        deadline = time.monotonic() + time_limit
        search = Search(bench, limit, bool(cold), saved_call=str(fault.path) if fault else None)
        try:
            result = list_on(bench)
        except Failed as failure:
            notes = [f"Listing failed: {failure.detail}"]
            result = Candidates(worker.environment, job.problem, Basis.LISTED, notes=notes)
        if named is None:
            if fault and fault.row.algorithm:  # which no list need have
                search.know(result)
                search.measure(fault.row.algorithm)
            measure_listed(search, result, deadline)
            if any(c.id.legacy_name for c in result) and time.monotonic() < deadline:
                try:
                    legacy_find(search)
                except Failed as failure:
                    result.notes.append(f"cuDNN's legacy find call failed: {failure.detail}")
        else:
            _measure_named(search, result, named, deadline)
        search.retime(search.finalists(), rounds=FINAL_ROUNDS, samples=FINAL_SAMPLES)
    result.basis, result.candidates = Basis.MEASURED, search.results()
    result.notes += search.remarks()
    if fault:
        ran = algorithm_label(fault.row)
        result.notes.append(f"Each result was also checked on the saved call, which {ran} ran.")
    if cold:
        result.notes.append(COLD_NOTE)
    return result
