"""Compare: PyTorch's picks, cuDNN's and ours, on one timer."""

from __future__ import annotations

import time
from collections import Counter

from convscope.bench import client
from convscope.bench.protocol import OUT_OF_TIME, Failed
from convscope.bench.remote import Bench
from convscope.progress import progress
from convscope.search.observing import fill_in_times, observe
from convscope.search.order import measure_listed
from convscope.search.search import Search, beats
from convscope.tasks import candidates as listing
from convscope.tasks import find as finding
from convscope.values.comparison import Choice, Compared, Comparison
from convscope.values.environment import Environment
from convscope.values.problem_files import Job, Source, Workload, workload
from convscope.values.units import counted, parse_bytes, positive

TIME_LIMIT = 30.0


def same_setup(a: Environment | None, b: Environment) -> bool:
    return a is not None and (a.gpu or "cpu", a.cudnn) == (b.gpu, b.cudnn)


def recorded_choice(job: Job) -> Choice | None:
    calls: Counter[str] = Counter()
    for row in job.rows:
        if row.algorithm:
            calls[row.algorithm] += row.calls
    if not calls:
        return None
    several = f"the commonest of {len(calls)} algorithms that ran" if len(calls) > 1 else None
    algorithm = calls.most_common(1)[0][0]
    imposed = any(
        r.algorithm == algorithm and r.chosen in ("forced", "ban", "pick", "unseen")
        for r in job.rows
    )
    return Choice(algorithm, detail="convscope chose it, not PyTorch" if imposed else several)


def _observe_pytorch(search: Search, result: Compared, repeat: int) -> None:
    # The autotuner goes first, so that its cost includes loading kernels, as it does in a job.
    runs = [observe(search, True, timed=run == 0) for run in range(repeat)]
    result.benchmark_picks = dict(Counter(run.algorithm for run in runs if run.algorithm))
    result.choices["heuristic"] = observe(search, False, timed=True)
    result.choices["benchmark"] = runs[0]
    result.choices["benchmark_all"] = observe(search, True, limit=0, timed=True)


def _ask_legacy_api(search: Search, result: Compared) -> None:
    listed = [c for c in search.candidates.values() if "legacy" in c.ranks]
    usable = [c for c in listed if c.allowed and c.status != "refused"]
    none = Choice(detail="the legacy API has nothing for this problem")
    result.choices["legacy_get"] = (
        Choice(min(usable, key=lambda c: c.ranks["legacy"]).id) if usable else none
    )
    try:
        found = finding.legacy_find(search)
        result.choices["legacy_find"] = Choice(found.id) if found else none
    except Failed as failure:
        result.choices["legacy_find"] = Choice(detail=f"{failure.status}: {failure.detail}")


def _choose_fastest(search: Search, result: Compared) -> None:
    # Winners are chosen on one set of samples and reported on another, so luck cannot flatter.
    for choice in result.choices.values():
        if choice.algorithm:
            search.measure(choice.algorithm)
    search.retime([*search.finalists(cudnn=True), *search.finalists(cudnn=False)], rounds=2)
    for chooser, cudnn in (("best_cudnn", True), ("best_route", False)):
        if ranked := search.ranked(cudnn):
            result.choices[chooser] = Choice(ranked[0].id)
    fill_in_times(search, list(result.choices.values()))

    timed = [
        search.candidates[c.algorithm]
        for c in result.choices.values()
        if c.algorithm in search.candidates and c.algorithm
    ]
    if sound := [c for c in timed if c.status == "ok"]:
        best = min(sound, key=lambda c: c.time_us or 0)
        for choice in result.choices.values():
            rival = search.candidates.get(choice.algorithm or "")
            choice.tied = bool(
                rival and rival in sound and rival is not best and not beats(best, rival)
            )
        result.choices["fastest"] = Choice(best.id, best.time_us, best.spread_us)


def _compare_one(
    bench: Bench, search: Search, job: Job, recorded: bool, repeat: int, time_limit: float
) -> Compared:
    layers = list(dict.fromkeys(row.layer for row in job.rows if row.layer))
    result = Compared(job.problem, job.calls, layers)
    if recorded and (choice := recorded_choice(job)):
        result.choices["recorded"] = choice
    _observe_pytorch(search, result, repeat)
    try:
        listed = listing.list_on(bench, route_engines=finding.ROUTE_ENGINES)
        result.notes += [note for note in listed.notes if listed.backend == "cudnn"]
        measure_listed(search, listed, time.monotonic() + time_limit)
    except Failed as failure:
        result.notes.append(f"Listing failed: {failure.detail}")
    if bench.worker.device != client.CPU:
        _ask_legacy_api(search, result)
    _choose_fastest(search, result)
    result.candidates = search.results()
    if late := sum(c.detail == OUT_OF_TIME for c in result.candidates):
        result.notes.append(f"{late} candidates were not run: {OUT_OF_TIME}.")
    return result


def compare(
    source: Source | Workload,
    *,
    device: object = None,
    repeat: int = 1,
    cold: bool = False,
    time_limit: float = TIME_LIMIT,
    max_workspace: int | str | None = None,
    hang_timeout: float = finding.HANG_TIMEOUT,
) -> Comparison:
    """Compares the ways of choosing an algorithm, for a problem, a list, a file or a recording.

    `repeat` runs PyTorch's autotuner that many times, to show how often it changes its mind.
    `time_limit` is for each problem's candidates. All of it runs in a worker process, so the
    caller's flags and plan cache are untouched.
    """
    work = workload(source, cpu_rows=client.device_index(device) == client.CPU)
    limit = parse_bytes(max_workspace)
    counted("repeat", repeat)
    positive("time_limit", time_limit)
    positive("hang_timeout", hang_timeout)
    for job in work.jobs:
        listing.as_problem(job.problem)
    with client.borrow(device) as worker:
        comparison = Comparison(worker.environment, list(work.notes))
        recorded = same_setup(work.observed_on, worker.environment)
        if work.observed_on and not recorded:
            comparison.notes.append(
                f"The recording was made on {work.observed_on}. Its engine numbers mean nothing "
                "here, so its picks are left out."
            )
        comparison.notes += ["L2 was evicted before each launch."] * cold
        for job in progress(work.jobs, "Comparing"):
            with worker.alone_on_device():
                bench = Bench(worker, job.problem, hang_timeout)
                search = Search(bench, limit, cold)
                comparison.results.append(
                    _compare_one(bench, search, job, recorded, repeat, time_limit)
                )
    return comparison
