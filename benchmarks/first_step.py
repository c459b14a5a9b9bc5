"""ResNet-50's first step, and its first at an unseen batch size: python benchmarks/first_step.py"""

from __future__ import annotations

import contextlib
import statistics
import tempfile

import torch

import convscope
from common import FreshProcesses, report, seconds
from convscope.bench import client
from zoo import Job


def make_picks(path: str) -> None:
    job = Job("resnet50")
    with convscope.record() as recording:
        job.step()
    convscope.tune(recording, output=path)


def first_steps(benchmark: bool, picks: str | None) -> list[float]:
    """Loading the extension and the picks counts towards the first step."""
    torch.backends.cudnn.benchmark = benchmark
    job = Job("resnet50")
    with contextlib.ExitStack() as stack:
        loading = seconds(lambda: stack.enter_context(convscope.apply(picks))) if picks else 0
        return [loading + seconds(job.step), seconds(lambda: job.step(job.batch[:48])), loading]


def main(runs: int = 3, with_autotuner: bool = True) -> None:
    fresh = FreshProcesses(__file__, 2 * runs + with_autotuner, setup="import torchvision")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/picks.json"
        make_picks(path)
        client.stop_all()
        pairs = [
            (fresh.call(first_steps, False, None), fresh.call(first_steps, True, path))
            for _ in range(runs)
        ]
    autotuned = fresh.call(first_steps, True, None) if with_autotuner else None
    report("entering apply, s", statistics.median(pair[1][2] for pair in pairs))
    for index, name in enumerate(("first step", "unseen batch size")):
        plain, applied = (statistics.median(pair[side][index] for pair in pairs) for side in (0, 1))
        report(f"{name}: benchmark=False, s", plain)
        report(f"{name}: picks / benchmark=False", applied / plain)
        if autotuned:
            report(f"{name}: benchmark=True / benchmark=False", autotuned[index] / plain)


if __name__ == "__main__":
    main()
