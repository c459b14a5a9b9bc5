"""The measurements behind advice: each recorded problem as it is, and under each change."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import Bench
from convscope.search.observing import fill_in_times, observe
from convscope.search.search import Search
from convscope.search.tuner import Options, Tuner
from convscope.tasks import candidates as listing
from convscope.tasks import find as finding
from convscope.tasks.compare import recorded_choice
from convscope.values import ids
from convscope.values.comparison import Choice
from convscope.values.picks import Pick
from convscope.values.problem import Problem
from convscope.values.problem_files import Job
from convscope.values.recording import Convolution


@dataclass
class Measured:
    """Times are for one call, in microseconds."""

    job: Job
    current: float
    heuristic: float
    benchmark: float
    tuning_us: float
    best_engine: float
    best_route: float | None = None  # only where a route beats every engine
    route: str | None = None
    copies: dict[str, float] = field(default_factory=dict)  # into the layout, by tensor
    variants: dict[str, float] = field(default_factory=dict)  # with the heuristic's pick


def was_autotuned(row: Convolution) -> bool:
    """A pick cached before the recording began, with the flag on throughout, is taken to be."""
    return bool(row.trials) or (row.chosen == "cached" and row.benchmark_calls == row.calls)


def variants_of(problem: Problem) -> dict[str, Problem]:
    variants = {"determinism": problem.replace(deterministic=not problem.deterministic)}
    if problem.layout == "contiguous" and len(problem.input) > 3 and problem.dtype != "float64":
        variants["channels_last"] = problem.replace(layout="channels_last")
    if problem.dtype == "float32":
        variants["half_precision"] = problem.replace(dtype="bfloat16")
    return variants


def _heuristic_time(worker: client.Worker, problem: Problem) -> float | None:
    search = Search(Bench(worker, problem, finding.HANG_TIMEOUT))
    choice = observe(search, benchmark=False)
    fill_in_times(search, [choice], rounds=1)
    return choice.time_us


def _copy_times(bench: Bench, job: Job) -> dict[str, float]:
    """What PyTorch spends bringing tensors into the layout, averaged over the calls."""
    times = {}
    for tensor in {tensor for row in job.rows for tensor in row.copied}:
        timing = bench.call("time", algorithm=f"copy:{tensor}", samples=5, budget_us=3000)
        calls = sum(row.calls for row in job.rows if tensor in row.copied)
        times[tensor] = timing["median_us"] * calls / job.calls
    return times


def measure(worker: client.Worker, job: Job, picks_hold: bool) -> Measured | None:
    """`picks_hold` says that the recording's engine numbers mean the same here."""
    bench = Bench(worker, job.problem, finding.HANG_TIMEOUT)
    search = Search(bench)
    autotuned, heuristic = observe(search, benchmark=True), observe(search, benchmark=False)
    was_on = any(map(was_autotuned, job.rows))
    current = (picks_hold and recorded_choice(job)) or (autotuned if was_on else heuristic)
    try:
        listed = listing.list_on(bench, legacy=False, route_engines=finding.ROUTE_ENGINES)
        copies = _copy_times(bench, job)
    except Failed:
        return None
    tuned = Tuner(search, listed, Options(), math.inf, every_kind=True).run()
    engines = search.ranked(cudnn=True)
    engine = Choice(engines[0].id) if engines else Choice()
    by_route = (
        isinstance(tuned, Pick)
        and not ids.AlgorithmId(tuned.algorithm).is_cudnn
        and tuned.algorithm != heuristic.algorithm
    )
    route = Choice(tuned.algorithm) if by_route and isinstance(tuned, Pick) else Choice()
    fill_in_times(search, [current, heuristic, autotuned, engine, route], rounds=2)
    if not (current.time_us and heuristic.time_us and autotuned.time_us):
        return None

    result = Measured(
        job,
        current.time_us,
        heuristic.time_us,
        autotuned.time_us,
        1e6 * (max(row.tuning_seconds for row in job.rows) or autotuned.tuning_seconds or 0),
        min(current.time_us, engine.time_us if engine.time_us and not engine.detail else math.inf),
        route.time_us,
        route.algorithm,
        copies,
    )
    for name, variant in variants_of(job.problem).items():
        if (microseconds := _heuristic_time(worker, variant)) is not None:
            result.variants[name] = microseconds
    return result
