"""Picks against benchmark=True for whole training steps: python benchmarks/models.py [MODEL...]"""

from __future__ import annotations

import statistics
import sys
import time
from collections import Counter

import torch

import convscope
from common import convolution_us, interleaved, paired_ratio, report, seconds
from convscope.bench.measures import peaks
from convscope.values.problem import bytes_touched, flops
from zoo import MODELS, Job


def floor_us(problem: convscope.Problem) -> float:
    peak = peaks("bfloat16", True)
    return max(flops(problem) / peak.tflops / 1e6, bytes_touched(problem) / peak.gbps / 1e3)


def compare(name: str, channels_last: bool) -> float:
    job = Job(name, channels_last=channels_last)
    with convscope.record() as recording:
        job.step()
    start = time.perf_counter()
    picks = convscope.tune(recording, allow_nan_spread=True)
    tuning = time.perf_counter() - start

    def with_picks(steps: int = 2) -> float:
        with convscope.apply(picks, strict=True):
            return seconds(job.step, steps)

    first_step = with_picks(1)
    stock = convolution_us(job.step)
    with convscope.apply(picks, strict=True):
        ours = convolution_us(job.step)
    steps = interleaved({"stock": lambda: seconds(job.step, 2), "picks": with_picks}, 12)
    floor = sum(calls * floor_us(problem) for problem, calls in recording.problems().items())
    ids = [convscope.AlgorithmId(pick.algorithm) for pick in picks]
    routes = Counter(name.without_inner for name in ids if not name.is_cudnn)
    print(
        f"{name:<14}{'channels_last' if channels_last else 'contiguous':<14}"
        f"convolutions {stock / 1000:.2f} -> {ours / 1000:.2f} ms ({stock / ours:.2f}x), "
        f"floor {floor / 1000:.2f}; "
        f"step {1000 * statistics.median(steps['stock']):.1f} ms "
        f"({paired_ratio(steps, 'stock', 'picks'):.2f}x); "
        f"tune {tuning:.1f} s, first step with picks {first_step:.1f} s, "
        f"autotuner {sum(row.tuning_seconds for row in recording):.1f} s; {dict(routes)}",
        flush=True,
    )
    return stock / ours


if __name__ == "__main__":
    print("ceilings:", peaks("bfloat16", True))
    torch.backends.cudnn.benchmark = True
    gains = [compare(name, layout) for name in sys.argv[1:] or MODELS for layout in (False, True)]
    report("convolution time, benchmark=True / picks", statistics.geometric_mean(gains))
    report("the smallest gain", min(gains))
