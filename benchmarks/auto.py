"""auto() from an empty cache of picks: python benchmarks/auto.py FOLDER SHARE SECONDS [NETWORK...]

FOLDER is what steps.py left. The first run ends when nothing is left to tune, or after SECONDS.
"""

from __future__ import annotations

import shutil
import statistics
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import convscope
import workloads
from common import seconds, steps_in_turn
from forked import Figures, Forked, show

SHORTEST_PAUSE_SECONDS = 0.1


def run(step: workloads.Step, share: float, limit: float) -> Figures:
    """Pauses are told from the steps' own times, and so include the plans built after a swap."""
    times: list[float] = []
    start = time.monotonic()
    block: Any = convscope.auto(share=share)
    with block:
        while (is_busy := block._pauses.is_watching()) and time.monotonic() < start + limit:
            times.append(seconds(step))
        whole = time.monotonic() - start
    usual = statistics.median(times)
    pauses = [t - usual for t in times[1:] if t - usual > SHORTEST_PAUSE_SECONDS]
    return {
        "s": whole,
        "share in pauses": sum(pauses) / whole,
        "longest pause, s": max(pauses, default=0),
        "problems tuned": len(block._tuning.tuned),
        "work left": is_busy,
    }


def two_runs(share: float, limit: float, name: str, results: Path) -> Iterator[Figures]:
    shutil.rmtree(results / name / "picks", ignore_errors=True)
    step = workloads.build(name).step
    yield {}
    first = run(step, share, limit)
    figures = {f"first run, {key}": value for key, value in first.items()}
    if not first["work left"]:
        figures |= {f"second run, {key}": value for key, value in run(step, share, limit).items()}
        tuned = partial(convscope.apply, results / f"{name}.json", strict=True)
        figures |= steps_in_turn(step, {"auto": convscope.auto, "tune and apply": tuned}, rounds=4)
    yield figures


def main(folder: str, share: str, limit: str, *names: str) -> None:
    part, results = partial(two_runs, float(share), float(limit)), Path(folder)
    processes = {
        name: Forked(part, name, results, results / name) for name in names or workloads.NETWORKS
    }
    assert all(process.gets_ready() for process in processes.values())
    for name, process in processes.items():
        show(name, process.figures())


if __name__ == "__main__":
    main(*sys.argv[1:])
