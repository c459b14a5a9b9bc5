"""Whether picks change training more than PyTorch's own choices do.

python benchmarks/loss_curve.py
"""

from __future__ import annotations

import statistics

import torch
from torch import nn

import convscope
from common import on_fresh_thread, report

STEPS = 200
SEEDS = range(8)  # one seed's gaps are too noisy to rank


def separable(channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 7, padding=3, groups=channels),
        nn.BatchNorm2d(channels),
        nn.Conv2d(channels, channels, 1),
        nn.GELU(),
    )


def train(seed: int, steps: int = STEPS) -> list[float]:
    """A network with a layer for each kind of route learns noisy class patterns."""
    torch.manual_seed(seed)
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


def stock_runs(benchmark: bool, enabled: bool) -> list[list[float]]:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.enabled = benchmark, enabled
    return on_fresh_thread(lambda: list(map(train, SEEDS)))


def distance(a: list[float], b: list[float]) -> float:
    return statistics.fmean(abs(x - y) for x, y in zip(a, b, strict=True))


def mean_gap(name: str, runs: list[list[float]], base: list[list[float]]) -> float:
    gaps = [1e6 * distance(a, b) for a, b in zip(runs, base, strict=True)]
    mean, error = statistics.fmean(gaps), statistics.stdev(gaps) / len(gaps) ** 0.5
    print(f"{name} to benchmark=False: {mean:.0f} +- {error:.0f} millionths")
    return mean


if __name__ == "__main__":
    with convscope.record() as recording:
        train(seed=0, steps=1)
    picks = convscope.tune(recording, allow_nan_spread=True, cuda_graphs=True)
    print(
        "picks:",
        sorted(
            {convscope.AlgorithmId(pick.algorithm).without_inner.without_knobs for pick in picks}
        ),
    )
    with convscope.apply(picks, strict=True):
        ours = list(map(train, SEEDS))
    with convscope.force("route:tiled"):  # which these small layers may not pick
        tiled = list(map(train, SEEDS))
    report("first loss", statistics.fmean(run[0] for run in ours))
    report("last loss", statistics.fmean(run[-1] for run in ours))

    base = stock_runs(benchmark=False, enabled=True)
    gap = mean_gap("picks", ours, base)
    mean_gap("route:tiled", tiled, base)
    autotuned = mean_gap("benchmark=True", stock_runs(benchmark=True, enabled=True), base)
    native = mean_gap("cuDNN off", stock_runs(benchmark=False, enabled=False), base)
    report("gap of picks / gap of benchmark=True", gap / autotuned)
    report("gap of picks / the wider stock gap", gap / max(autotuned, native))
