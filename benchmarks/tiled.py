"""Picks on the layers that route:tiled is for: python benchmarks/tiled.py [heavy] [narrow]

heavy: the calls that cost the eight networks most, against their floors.
narrow: contiguous layers of 16 to 96 channels with a bias, against cuDNN's best engine in
channels-last with none.
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence

import torch

import convscope
from common import device_us, real_call, report
from convscope import Environment, Problem
from convscope.results.problem_files import workload
from convscope.values.floor import floor_in
from convscope.values.problem import PASSES, canonical

HEAVY = os.path.join(os.path.dirname(__file__), "problems", "heavy.json")
CHANNELS = (16, 32, 64, 96)
# A vocoder's, an upscaler's and a medical volume's: 2^20 pixels each. 1-D has no channels-last.
SIDES_AND_TAPS = (((1, 2**19), (1, 7)), ((512, 1024), (3, 3)), ((64, 64, 128), (3, 3, 3)))


def picked(problems: Sequence[Problem], routes: bool = True) -> list[tuple[float, str]]:
    """Each one's time on a real call, and its algorithm."""
    start = time.perf_counter()
    picks = convscope.tune(problems, routes=routes)
    report("tuning, s", time.perf_counter() - start)
    table = {pick.problem: pick.algorithm for pick in picks}
    with convscope.apply(picks, strict=True):
        return [(device_us(real_call(p)), table[canonical(p)]) for p in problems]


def heavy(path: str = HEAVY) -> None:
    problems = [job.problem for job in workload(path).jobs]
    gpu, ratios = Environment(torch.cuda.get_device_name()), []
    for problem, (time_us, algorithm) in zip(problems, picked(problems), strict=True):
        floor = floor_in(gpu, problem)
        assert floor, f"the ceilings of the {gpu.gpu} are not known"
        ratios.append(time_us / floor.time_us)
        figures = f"{time_us:>8.1f} us{ratios[-1]:>6.2f}x"
        print(f"{problem.name:<12}{problem.pass_:<16}{figures} {algorithm}")
    report(f"time / floor on the {gpu.gpu}", statistics.geometric_mean(ratios))


def narrow(channels: Sequence[int] = CHANNELS) -> None:
    layers = [
        Problem((2, c, *sides), (c, c, *taps), padding=[k // 2 for k in taps], dtype="float16")
        for c in channels
        for sides, taps in SIDES_AND_TAPS
    ]
    ours = [p.replace(pass_=name, bias=name != "backward_data") for p in layers for name in PASSES]
    theirs = [p.replace(layout="channels_last", bias=False) for p in ours]
    gains: dict[str, list[float]] = {name: [] for name in PASSES}
    for p, (own_us, algorithm), (peer_us, _) in zip(
        ours, picked(ours), picked(theirs, routes=False), strict=True
    ):
        gains[p.pass_].append(peer_us / own_us)
        shape = "x".join(map(str, p.weight))
        print(f"{shape:<14}{p.pass_:<16}{peer_us:>8.1f}{own_us:>8.1f} us {algorithm}")
    means = {name: statistics.geometric_mean(values) for name, values in gains.items()}
    for name, mean in (means | {"all": statistics.geometric_mean(means.values())}).items():
        report(f"channels-last cuDNN / contiguous picks, {name}", mean)


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {"heavy": heavy, "narrow": narrow}
    for part in sys.argv[1:] or parts:
        parts[part]()
