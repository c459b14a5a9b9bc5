"""What PyTorch picks for a problem when left to itself, seen in the worker and then timed."""

from __future__ import annotations

from convscope.bench.protocol import Failed
from convscope.results.comparison import Choice
from convscope.results.problem_files import Job
from convscope.rows.row import chosen_by_convscope
from convscope.search.listing import CUDNN
from convscope.search.search import Search
from convscope.values.ids import NATIVE
from convscope.values.words import Chosen, Status

DEFAULT_BENCHMARK_LIMIT = 10
CHOICE_SAMPLES = 15  # in each round


def observe(
    search: Search, *, benchmark: bool, limit: int = DEFAULT_BENCHMARK_LIMIT, timed: bool = False
) -> Choice:
    """The pick alone. With `timed`, also the time of PyTorch's whole call."""
    try:
        row = search.bench.observe(benchmark=benchmark, limit=limit, timed=timed)
    except Failed as failure:
        return Choice(detail=f"PyTorch's call {failure.status}: {failure.detail}")
    choice = Choice(
        row.algorithm if row.backend.startswith(CUDNN) else NATIVE,
        call_us=row.call_us,
        tuning_seconds=row.tuning_seconds or None,
        detail=row.reason,
    )
    if row.chosen == Chosen.CACHED:
        choice.detail = "this is an earlier pick: in legacy mode PyTorch's cache outlives a thread"
    return choice


def recorded_choice(job: Job) -> Choice | None:
    calls = job.algorithms()
    if not calls:
        return None
    [(algorithm, _)] = calls.most_common(1)
    if any(r.algorithm == algorithm and chosen_by_convscope(r) for r in job.rows):
        return Choice(algorithm, detail="convscope chose it, not PyTorch")
    several = f"the commonest of {len(calls)} algorithms that ran" if len(calls) > 1 else None
    return Choice(algorithm, detail=several)


def fill_in_times(search: Search, choices: list[Choice], *, rounds: int = 3) -> None:
    """Times the choices side by side, on fresh samples."""
    picked = [(choice, search.measure(choice.algorithm)) for choice in choices if choice.algorithm]
    search.retime([candidate for _, candidate in picked], rounds=rounds, samples=CHOICE_SAMPLES)
    for choice, candidate in picked:
        choice.time_us, choice.spread_us = candidate.time_us, candidate.spread_us
        if candidate.status != Status.OK:
            choice.detail = f"{candidate.status}: {candidate.detail}"
