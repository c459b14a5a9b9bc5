"""What advise predicts, against really making the change: python benchmarks/advice.py"""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

import convscope
from common import convolution_us, report, seconds
from convscope.tasks.advise import advise
from convscope.values.advice import Finding
from zoo import Job


def finding(recording: convscope.Recording, topic: str, budget: float = 300) -> Finding:
    return next(found for found in advise(recording, budget).findings if found.topic == topic)


def channels_last(name: str) -> None:
    before, after = Job(name, channels_last=False), Job(name, channels_last=True)
    with convscope.record() as recording:
        before.step()
    after.step()
    predicted = finding(recording, "channels_last").saving_us or 0
    measured = convolution_us(before.step, with_bias=False) - convolution_us(
        after.step, with_bias=False
    )
    report(f"{name}: predicted saving, us", predicted)
    report(f"{name}: measured saving, us", measured)
    report(f"{name}: error, %", 100 * abs(predicted / measured - 1), at_most=15)


def benchmark_verdict(name: str, widths: list[int]) -> None:
    """The truth is whether the second half of the program runs faster with the flag on."""
    sizes = ((5, 32), (32, 48), (48, 48), (48, 3))
    model = nn.Sequential(*(nn.Conv2d(a, b, 5, padding=2) for a, b in sizes)).cuda()

    def steps(part: list[int]) -> None:
        for width in part:
            model(torch.randn(32, 5, 128, width, device="cuda")).sum().backward()

    def second_half_seconds(benchmark: bool) -> float:
        torch.backends.cudnn.benchmark = benchmark
        with torch.autograd.set_multithreading_enabled(
            False
        ):  # so that the thread's cache is fresh
            steps(widths[: len(widths) // 2])
            return seconds(lambda: steps(widths[len(widths) // 2 :]))

    with convscope.record() as recording:
        steps(widths)
    verdict = finding(recording, "benchmark", budget=10)
    times = []
    for benchmark in (True, False):
        with ThreadPoolExecutor(1) as fresh:
            times.append(fresh.submit(second_half_seconds, benchmark).result())
    print(f"{name}: {verdict.summary}")
    report(f"{name}: measured time, benchmark on / off", times[0] / times[1])
    report(
        f"{name}: verdict is right",
        bool(verdict.figures["worth_it"]) == (times[0] < 0.98 * times[1]),
        at_least=1,
    )


if __name__ == "__main__":
    channels_last("resnet50")
    channels_last("convnext_tiny")
    benchmark_verdict("fixed size", [128] * 40)
    benchmark_verdict("variable size", [96, 104, 112, 120])
