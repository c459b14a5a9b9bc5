"""A server's first request, in a fresh container and on a new thread.

python benchmarks/first_request.py
"""

from __future__ import annotations

import contextlib
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn

import convscope
from common import FreshProcesses, Work, report, seconds
from convscope.bench import client
from convscope.native import extension
from convscope.tasks.build_kernels import build_kernels

THREADS = 5


def served_model() -> Work:
    """Depthwise layers in channels-last, whose plans are the slowest to build."""
    layers, width = [], 64
    for taps in 3, 5, 7:
        layers.append(nn.Conv2d(width, width, taps, padding=taps // 2, groups=width))
        layers.append(nn.Conv2d(width, 2 * width, 1))
        width *= 2
        layers.append(nn.Conv2d(width, width, taps, 2, taps // 2, groups=width))
    model = nn.Sequential(*layers).cuda().half().requires_grad_(False)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload, unused-ignore]
    x = torch.randn(4, 256, 256, 64, device="cuda", dtype=torch.float16).movedim(-1, 1)
    return lambda: model(x)


def save_kernels(picks: str, kernels: str) -> int:
    return build_kernels(picks, kernels, None)


def first_requests(picks: str | None, kernels: str | None, prepare: bool) -> dict[str, float]:
    request, figures = served_model(), {}
    extension.load()
    with contextlib.ExitStack() as stack:
        os.environ["CONVSCOPE_CACHE"] = stack.enter_context(tempfile.TemporaryDirectory())
        if picks:
            applied = stack.enter_context(convscope.apply(picks, kernels=kernels))
            if prepare:
                figures["prepare()"] = seconds(applied.prepare)
        figures["first request"] = seconds(request)
        figures["later request"] = seconds(request, 5)
        workers = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(THREADS)]
        firsts = [worker.submit(seconds, request).result() for worker in workers]
        figures["a new thread's first"] = statistics.median(firsts)
    return figures


def main() -> None:
    fresh = FreshProcesses(__file__, 5)
    request = served_model()
    with convscope.record() as recording:
        request()
    with tempfile.TemporaryDirectory() as folder:
        picks, kernels = f"{folder}/picks.json", f"{folder}/picks.kernels"
        print(convscope.tune(recording, output=picks, budget=10))
        client.stop_all()
        fresh.call(save_kernels, picks, kernels)
        report("kernels file, MiB", Path(kernels).stat().st_size / 2**20)
        for name, arguments in {
            "stock": (None, None, False),
            "picks": (picks, None, False),
            "picks and kernels": (picks, kernels, False),
            "picks and kernels, prepared": (picks, kernels, True),
        }.items():
            for figure, value in fresh.call(first_requests, *arguments).items():
                report(f"{name}: {figure}, ms", 1000 * value)


if __name__ == "__main__":
    main()
