"""Sets every way of choosing one problem's algorithm side by side, on one timer."""

from __future__ import annotations

import time
from collections import Counter

from convscope.bench.protocol import Failed, OutOfTime
from convscope.results.comparison import Choice, Compared
from convscope.search.listing import CUDNN, list_on
from convscope.search.observing import fill_in_times, observe
from convscope.search.order import legacy_find, measure_listed
from convscope.search.search import Search, beats, time_of
from convscope.values.words import Status

FINAL_ROUNDS, FINAL_SAMPLES = 2, 5


def _observe_pytorch(search: Search, result: Compared, repeat: int) -> None:
    # The autotuner goes first, so that its cost includes loading kernels, as it does in a job.
    runs = [observe(search, benchmark=True, timed=run == 0) for run in range(repeat)]
    result.benchmark_picks = dict(Counter(str(run.algorithm) for run in runs if run.algorithm))
    result.choices["heuristic"] = observe(search, benchmark=False, timed=True)
    result.choices["benchmark"] = runs[0]
    result.choices["benchmark_all"] = observe(search, benchmark=True, limit=0, timed=True)


def _ask_legacy_api(search: Search, result: Compared) -> None:
    listed = [c for c in search.candidates.values() if "legacy" in c.ranks]
    if not listed:  # the CPU, or cuDNN is switched off
        return
    usable = [c for c in listed if c.allowed and c.status != Status.REFUSED]
    none = Choice(detail="the legacy API has nothing for this problem")
    result.choices["legacy_get"] = (
        Choice(min(usable, key=lambda c: c.ranks["legacy"]).id) if usable else none
    )
    try:
        found = legacy_find(search)
        result.choices["legacy_find"] = Choice(found.id) if found else none
    except Failed as failure:
        result.choices["legacy_find"] = Choice(detail=f"{failure.status}: {failure.detail}")


def _choose_fastest(search: Search, result: Compared) -> None:
    # Winners are chosen on one set of samples and reported on another, so luck cannot flatter.
    for choice in result.choices.values():
        if choice.algorithm:
            search.measure(choice.algorithm)
    finalists = [*search.finalists(cudnn=True), *search.finalists(cudnn=False)]
    search.retime(finalists, rounds=FINAL_ROUNDS, samples=FINAL_SAMPLES)
    for chooser, cudnn in (("best_cudnn", True), ("best_route", False)):
        if ranked := search.ranked(cudnn):
            result.choices[chooser] = Choice(ranked[0].id)
    fill_in_times(search, list(result.choices.values()))

    sound = {candidate.id: candidate for candidate in search.ranked()}
    timed = [(c, sound[c.algorithm]) for c in result.choices.values() if c.algorithm in sound]
    if timed:
        best = min((candidate for _, candidate in timed), key=time_of)
        for choice, rival in timed:
            choice.tied = rival is not best and not beats(best, rival)
        result.choices["fastest"] = Choice(best.id, best.time_us, best.spread_us)


def fill_in_choices(search: Search, result: Compared, *, repeat: int, time_limit: float) -> None:
    """`result` may hold the recorded choice already, which is then timed with the others."""
    _observe_pytorch(search, result, repeat)
    try:
        listed = list_on(search.bench)
        if listed.backend == CUDNN:
            result.notes += listed.notes
        measure_listed(search, listed, time.monotonic() + time_limit)
    except Failed as failure:
        result.notes.append(f"Listing failed: {failure.detail}")
    _ask_legacy_api(search, result)
    _choose_fastest(search, result)
    result.candidates = search.results()
    if search.late:
        result.notes.append(f"{len(search.late)} candidates were not run: {OutOfTime()}.")
