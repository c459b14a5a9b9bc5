"""Inference at a new input size each call: python benchmarks/sizes.py [NETWORK...]"""

from __future__ import annotations

import random
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn

import convscope
import workloads
from common import Block, on_fresh_thread, peak_mib, report, seconds, steps_in_turn

Shape = tuple[int, ...]
TUNED_SIZES, WARM_UP_SIZES, NEW_SIZES, SIZES_IN_TURN = 4, 1, 16, 4
AUTOTUNED_SIZES = 2  # each takes seconds
# The input's shape at two places from 0 to 1 in its range of sizes.
SHAPES: dict[str, Callable[[float, float], Shape]] = {
    "hifigan": lambda a, _: (1, 200 + int(800 * a), 80),
    "resnet50": lambda a, b: (1, 3, 320 + int(480 * a), 320 + int(480 * b)),
}


def call_on(model: nn.Module, shape: Shape) -> Callable[[], object]:
    x = torch.randn(shape, device="cuda", dtype=torch.float16)
    return torch.no_grad()(lambda: model(x))


def side(model: nn.Module, shapes: list[Shape], block: Block) -> dict[str, float]:
    """Each size in turn is new, and then seen."""
    new, seen, memory = [], [], []
    torch._C._cuda_clearCublasWorkspaces()  # which would count against the next side
    with block():
        for shape in shapes:
            call = call_on(model, shape)
            new.append(1000 * seconds(call))
            seen.append(1000 * statistics.median(seconds(call) for _ in range(3)))
            memory.append(peak_mib(call))
    return {
        "a new size, ms": statistics.median(new[WARM_UP_SIZES:]),
        "a size seen before, ms": statistics.median(seen[WARM_UP_SIZES:]),
        "peak memory, MiB": max(memory),
    }


def seen_in_turn(model: nn.Module, shapes: list[Shape], nearby: Block) -> float:
    """The host's speed drifts, so only this tells a small difference."""
    calls = [call_on(model, shape) for shape in shapes]
    times = steps_in_turn(
        lambda: [seconds(call) for call in calls], {"on": nearby, "off": nullcontext}, rounds=10
    )
    return times["on, ms"] / times["off, ms"]


def compare(name: str) -> None:
    model = workloads.build(name).model.half().eval()
    torch.backends.cudnn.benchmark = False
    with convscope.record() as recording:
        for index in range(TUNED_SIZES):
            place = index / (TUNED_SIZES - 1)
            call_on(model, SHAPES[name](place, place))()
    start = time.perf_counter()
    picks = convscope.tune(recording)
    report(f"{name}: tuning at {TUNED_SIZES} sizes, s", time.perf_counter() - start)

    rng = random.Random(0)
    shapes = [SHAPES[name](rng.random(), rng.random()) for _ in range(WARM_UP_SIZES + NEW_SIZES)]
    nearby = partial(convscope.apply, picks, nearby=True)
    # Ours goes first, so that nothing that cuDNN keeps from another side can help it.
    for label, benchmark, block, count in (
        ("nearby", False, nearby, NEW_SIZES),
        ("benchmark=False", False, nullcontext, NEW_SIZES),
        ("benchmark=True", True, nullcontext, AUTOTUNED_SIZES),
    ):
        torch.backends.cudnn.benchmark = benchmark
        figures = on_fresh_thread(partial(side, model, shapes[: WARM_UP_SIZES + count], block))
        for figure, value in figures.items():
            report(f"{name}, {label}: {figure}", value)
    torch.backends.cudnn.benchmark = False
    ratio = seen_in_turn(model, shapes[:SIZES_IN_TURN], nearby)
    report(f"{name}: seen sizes, nearby / benchmark=False", ratio)


if __name__ == "__main__":
    for network in sys.argv[1:] or SHAPES:
        compare(network)
