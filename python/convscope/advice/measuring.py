"""The measurements behind advice: each recorded problem as it is, and under each change."""

from __future__ import annotations

import contextlib
import math
import statistics
from dataclasses import replace

from convscope.bench import client
from convscope.bench.protocol import Bench, Failed, Sampling
from convscope.bench.remote import RemoteBench
from convscope.results.analysis.measurements import Measured, was_autotuned
from convscope.results.comparison import Choice
from convscope.results.problem_files import Job
from convscope.search.efforts import NORMAL, Options
from convscope.search.listing import list_on
from convscope.search.observing import fill_in_times, observe, recorded_choice
from convscope.search.search import Search
from convscope.search.tuner import NoPick, Tuner
from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem

COPY_SAMPLING = Sampling(samples=5, budget_us=3000)
# Advice tells engines from routes, so it needs the best of each.
TUNING = Options(replace(NORMAL, every_kind=True))


def _copy_times(bench: Bench, job: Job) -> dict[str, float]:
    """What PyTorch spends bringing tensors into the layout, averaged over the calls."""
    times = {}
    for tensor in {tensor for row in job.rows for tensor in row.copied}:
        timing = bench.time_copy(tensor=tensor, sampling=COPY_SAMPLING)
        calls = sum(row.calls for row in job.rows if tensor in row.copied)
        times[tensor] = statistics.median(timing.samples_us) * calls / job.calls
    return times


def measure(
    worker: client.Worker, job: Job, variants: dict[str, Problem], picks_hold: bool
) -> Measured | None:
    """`picks_hold` says that the recording's engine numbers mean the same here."""
    bench = RemoteBench(worker, job)
    search = Search(bench)
    autotuned, heuristic = observe(search, benchmark=True), observe(search, benchmark=False)
    was_on = any(map(was_autotuned, job.rows))
    current = (picks_hold and recorded_choice(job)) or (autotuned if was_on else heuristic)
    try:
        listed = list_on(bench, legacy=False)
        copies = _copy_times(bench, job)
    except Failed:
        return None
    route = Choice()
    with contextlib.suppress(NoPick):
        tuned = AlgorithmId(Tuner(search, listed, TUNING).run().algorithm)
        if not tuned.is_cudnn and tuned != heuristic.algorithm:
            route = Choice(tuned)
    engines = search.ranked(cudnn=True)
    engine = Choice(engines[0].id) if engines else Choice()
    fill_in_times(search, [current, heuristic, autotuned, engine, route], rounds=2)
    if not (current.time_us and heuristic.time_us and autotuned.time_us):
        return None

    tuning_seconds = max(row.tuning_seconds for row in job.rows) or autotuned.tuning_seconds or 0
    engine_us = engine.time_us if engine.time_us and not engine.detail else math.inf
    result = Measured(
        job=job,
        current=current.time_us,
        heuristic=heuristic.time_us,
        benchmark=autotuned.time_us,
        tuning_us=1e6 * tuning_seconds,
        best_engine=min(current.time_us, engine_us),
        best_route=route.time_us,
        route=route.algorithm,
        copies=copies,
    )
    for topic, variant in variants.items():
        search = Search(RemoteBench(worker, replace(job, problem=variant)))
        choice = observe(search, benchmark=False)
        fill_in_times(search, [choice], rounds=1)
        if choice.time_us is not None:
            result.variants[topic] = choice.time_us
    return result
