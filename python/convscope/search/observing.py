"""What PyTorch picks for a problem when left to itself, seen in the worker and then timed."""

from __future__ import annotations

from convscope.bench.protocol import Failed
from convscope.search.search import Search
from convscope.values import ids
from convscope.values.comparison import Choice

DEFAULT_BENCHMARK_LIMIT = 10


def observe(
    search: Search, benchmark: bool, limit: int = DEFAULT_BENCHMARK_LIMIT, timed: bool = False
) -> Choice:
    """The pick alone. With `timed`, also the time of PyTorch's whole call."""
    try:
        row = search.bench.call("observe", benchmark=benchmark, limit=limit, timed=timed)
    except Failed as failure:
        return Choice(detail=f"PyTorch's call {failure.status}: {failure.detail}")
    choice = Choice(
        row["algorithm"] if row["backend"].startswith("cudnn") else ids.NATIVE,
        call_us=row.get("call_us"),
        tuning_seconds=row["tuning_seconds"] or None,
        detail=row["reason"],
    )
    if row["chosen"] == "cached":
        choice.detail = "this is an earlier pick: in legacy mode PyTorch's cache outlives a thread"
    return choice


def fill_in_times(search: Search, choices: list[Choice], rounds: int = 3) -> None:
    """Times the choices side by side, on fresh samples."""
    picked = [(choice, search.measure(choice.algorithm)) for choice in choices if choice.algorithm]
    search.retime([candidate for _, candidate in picked], rounds, samples=15)
    for choice, candidate in picked:
        choice.time_us, choice.spread_us = candidate.time_us, candidate.spread_us
        if candidate.status != "ok":
            choice.detail = f"{candidate.status}: {candidate.detail}"
