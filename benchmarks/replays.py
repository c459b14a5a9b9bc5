"""Layers' times in a CUDA graph's replays, over their times without a graph.

python benchmarks/replays.py FOLDER [NETWORK...]
Each network's whole step is captured by hand. compiled.py does that for compiled networks.
"""

from __future__ import annotations

import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

import convscope
import workloads
from common import Work, interleaved, steps_in_turn
from forked import Figures, Forked, show

TOLERANCE = 0.1
STEPS = 4  # a recording traces the last three
TURNS = 5  # one trace of a layer of 10 us is off by a few percent

Layer = tuple[str | None, tuple[int, ...]]


def layer_times(step: Work) -> dict[Layer, float]:
    """Microseconds in a step, over all passes. Calls with no name go by their filter."""
    step()
    with convscope.record(timed=True) as recording:
        for _ in range(STEPS):
            step()
    times: dict[Layer, float] = defaultdict(float)
    for row in recording:
        times[row.layer, row.problem.weight] += (row.total_us or 0) / STEPS
    return times


def medians(traces: list[dict[Layer, float]]) -> dict[Layer, float]:
    """A layer that any trace lacks, or left untimed, has a time of zero."""
    times = {layer: [trace.get(layer, 0) for trace in traces] for layer in traces[0]}
    return {layer: min(some) and statistics.median(some) for layer, some in times.items()}


def replays(step: Work, _: Path) -> Figures:
    with convscope.record():  # a capture is seen only once a block has opened
        step()
    graph = workloads.captured(step, warmup=1)
    steps = steps_in_turn(graph.replay, {"off": nullcontext, "on": convscope.record}, rounds=4)
    sides = {"plain": partial(layer_times, step), "replayed": partial(layer_times, graph.replay)}
    plain, replayed = map(medians, interleaved(sides, TURNS).values())
    ratios = {layer: replayed.get(layer, 0) / time for layer, time in plain.items()}
    outside = [layer for layer, ratio in ratios.items() if abs(ratio - 1) > TOLERANCE]
    for layer in outside:
        times_us = (f"{side.get(layer, 0):.1f}" for side in (plain, replayed))
        print(layer[0], "takes", " us, and in a replay ".join(times_us), flush=True)
    return {
        "layers": len(ratios),
        "layers within 10% in replays": len(ratios) - len(outside),
        "lowest ratio": min(ratios.values()),
        "highest ratio": max(ratios.values()),
        "ratio of the totals": sum(replayed.values()) / sum(plain.values()),
        "replay, ms": steps["off, ms"],
        "recorded replay / replay": steps["on, ms"] / steps["off, ms"],
    }


def comparing(name: str, results: Path) -> Iterator[Figures]:
    step = workloads.build(name).step
    step()
    torch.cuda.empty_cache()
    yield {}
    yield replays(step, results)


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]), sys.argv[2:] or workloads.NETWORKS
    processes = {name: Forked(comparing, name, folder, folder / name) for name in names}
    ready = {name: process for name, process in processes.items() if process.gets_ready()}
    for network, process in ready.items():
        show(network, process.figures())
