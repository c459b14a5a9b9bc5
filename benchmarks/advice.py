"""What advise predicts, against really making the change: python benchmarks/advice.py"""

from __future__ import annotations

from functools import partial

import torch
from torch import nn

import convscope
from common import convolution_us, on_fresh_thread, report, seconds
from convscope import Finding, advise
from zoo import Job


def finding(recording: convscope.Recording, topic: str, budget: float = 300) -> Finding:
    return next(
        found for found in advise(recording, budget=budget).findings if found.topic == topic
    )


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
    report(f"{name}: error, %", 100 * abs(predicted / measured - 1))


def benchmark_verdict(name: str, widths: list[int]) -> None:
    """The truth is whether the second half of the program runs faster with the flag on."""
    sizes = ((5, 32), (32, 48), (48, 48), (48, 3))
    model = nn.Sequential(*(nn.Conv2d(a, b, 5, padding=2) for a, b in sizes)).cuda()

    def steps(part: list[int]) -> None:
        for width in part:
            model(torch.randn(32, 5, 128, width, device="cuda")).sum().backward()

    def second_half_seconds(benchmark: bool) -> float:
        torch.backends.cudnn.benchmark = benchmark
        steps(widths[: len(widths) // 2])
        return seconds(lambda: steps(widths[len(widths) // 2 :]))

    with convscope.record() as recording:
        steps(widths)
    verdict = finding(recording, "benchmark", budget=10)
    times = [on_fresh_thread(partial(second_half_seconds, on)) for on in (True, False)]
    print(f"{name}: {verdict.summary}")
    report(f"{name}: measured time, benchmark on / off", times[0] / times[1])
    report(
        f"{name}: verdict is right",
        bool(verdict.figures["worth_it"]) == (times[0] < 0.98 * times[1]),
    )


if __name__ == "__main__":
    channels_last("resnet50")
    channels_last("convnext_tiny")
    benchmark_verdict("fixed size", [128] * 40)
    benchmark_verdict("variable size", [96, 104, 112, 120])
