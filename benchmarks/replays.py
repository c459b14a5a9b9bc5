"""Layers' times in a CUDA graph's replays, over their times without a graph.

python benchmarks/replays.py FOLDER [NETWORK...]
Each network's whole step is captured by hand. compiled.py does that for compiled networks.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch

import convscope
import workloads
from common import Work, steps_in_turn
from forked import Figures, Forked, show

TOLERANCE = 0.1
TRACED_STEPS = 3


def layer_times(step: Work) -> Counter[tuple[str | None, tuple[int, ...]]]:
    """Nanoseconds, over all passes and steps. Calls with no name go by their filter."""
    step()
    with convscope.record(timed=True) as recording:
        for _ in range(1 + TRACED_STEPS):
            step()
    times: Counter[tuple[str | None, tuple[int, ...]]] = Counter()
    for row in recording:
        times[row.layer, row.problem.weight] += round(1e3 * (row.total_us or 0))
    return times


def replays(step: Work, _: Path) -> Figures:
    plain = layer_times(step)
    graph = workloads.captured(step, warmup=1)
    steps = steps_in_turn(graph.replay, {"off": nullcontext, "on": convscope.record}, rounds=4)
    replayed = layer_times(graph.replay)
    ratios = {layer: replayed[layer] / time for layer, time in plain.items()}
    outside = [layer for layer, ratio in ratios.items() if abs(ratio - 1) > TOLERANCE]
    for layer in outside:
        times_us = (f"{side[layer] / 1e3 / (1 + TRACED_STEPS):.1f}" for side in (plain, replayed))
        print(layer[0], "takes", " us, and in a replay ".join(times_us), flush=True)
    return {
        "layers": len(ratios),
        "layers within 10% in replays": len(ratios) - len(outside),
        "lowest ratio": min(ratios.values()),
        "highest ratio": max(ratios.values()),
        "ratio of the totals": replayed.total() / plain.total(),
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
