"""Whether picks change training more than PyTorch's own choices do.

python benchmarks/loss_curve.py
"""

from __future__ import annotations

import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import convscope
from common import report

STEPS = 200


def separable(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 7, padding=3, groups=channels),
        nn.BatchNorm2d(channels),
        nn.Conv2d(channels, channels, 1),
        nn.GELU(),
    )


def train(steps: int = STEPS) -> list[float]:
    """A network with a layer for each kind of route learns noisy class patterns."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.Sequential(
            nn.Conv2d(3, 32, 7, stride=2, padding=3),
            separable(32),
            nn.Conv2d(32, 96, 4, stride=4),
            separable(96),
            nn.Conv2d(96, 96, 3, padding=1),
            nn.AdaptiveAvgPool2d(2),
            nn.Flatten(),
            nn.Linear(384, 10),
        )
        patterns = torch.randn(10, 3, 8, 8).repeat(1, 1, 16, 16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for _ in range(steps):
        labels = torch.randint(10, (64,), device="cuda")
        images = 0.05 * patterns[labels] + torch.randn(64, 3, 128, 128, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        losses.append(loss.detach())
    return [loss.item() for loss in losses]


def stock_run(benchmark: bool, enabled: bool, deterministic: bool = False) -> list[float]:
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark, torch.backends.cudnn.enabled = benchmark, enabled
    with torch.autograd.set_multithreading_enabled(False):  # so that the thread's cache is fresh
        return train()


def distance(a: list[float], b: list[float]) -> float:
    return statistics.fmean(abs(x - y) for x, y in zip(a, b, strict=True))


if __name__ == "__main__":
    with convscope.record() as recording:
        train(1)
    picks = convscope.tune(recording, allow_nan_spread=True, cuda_graphs=True)
    print("picks:", sorted({pick.algorithm.partition("/")[0].partition("_k")[0] for pick in picks}))
    with convscope.apply(picks, strict=True):
        ours = train()
    stock = {}
    for name, setting in {
        "benchmark=False": (False, True),
        "benchmark=True": (True, True),
        "deterministic": (False, True, True),
        "no cuDNN": (False, False),
    }.items():
        with ThreadPoolExecutor(1) as fresh:
            stock[name] = fresh.submit(stock_run, *setting).result()
    report("first loss", ours[0])
    report("last loss", ours[-1])
    gaps = {
        pair: distance(stock[pair[0]], stock[pair[1]]) for pair in itertools.combinations(stock, 2)
    }
    for (first, second), gap in gaps.items():
        report(f"mean gap x 1000, {first} to {second}", 1000 * gap)
    gap = distance(ours, stock["benchmark=False"])
    report(
        "mean gap x 1000, picks to benchmark=False",
        1000 * gap,
        at_most=round(1000 * max(gaps.values()), 3),
    )
