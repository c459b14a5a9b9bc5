"""What recording and forcing cost the host: python benchmarks/overhead.py"""

from __future__ import annotations

import statistics
import time

import torch

import convscope
from common import Work, interleaved, paired_ratio, real_call, report, seconds
from convscope.blocks.recorder import Recorder
from zoo import Job

SMALL = convscope.Problem((1, 8, 8, 8), (8, 8, 3, 3), layout="channels_last")


def host_seconds(call: Work, times: int = 200) -> float:
    """Too few calls to fill the launch queue, so the GPU's time does not enter."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        call()
    return (time.perf_counter() - start) / times


def idle_cost() -> list[float]:
    """A convolution against a ReLU, which cancels drift, before and after the hook goes in."""
    x = torch.ones(8, device="cuda")
    call = real_call(SMALL)
    sides = {"convolution": lambda: host_seconds(call), "relu": lambda: host_seconds(x.relu)}
    ratios = []
    for _ in range(2):
        ratios.append(paired_ratio(interleaved(sides, 100), "convolution", "relu").value)
        with convscope.record():
            pass
    return ratios


def recording_cost() -> None:
    job = Job("resnet50")
    seconds(job.step, 5)

    recorder = Recorder().native  # what record() opens, without reading it out after every step

    def recorded() -> float:
        recorder.open()
        elapsed = seconds(job.step)
        recorder.close()
        return elapsed

    samples = interleaved({"plain": lambda: seconds(job.step), "recorded": recorded}, 200)
    plain = statistics.median(samples["plain"])
    report("ResNet-50 step, ms", 1000 * plain)
    report("recorded / plain", paired_ratio(samples, "recorded", "plain").value)
    with torch.profiler.profile():
        report("torch.profiler / plain", seconds(job.step, 3) / plain)


def forcing_cost() -> None:
    for name in ("forward", "backward_filter"):
        call = real_call(SMALL.replace(pass_=name))
        with convscope.record() as recording:
            call()

        def forced(
            call: Work = call, name: str = name, engine: str = recording[0].algorithm or ""
        ) -> float:
            with convscope.force(engine, passes=name):
                return host_seconds(call)

        samples = interleaved({"own": lambda call=call: host_seconds(call), "forced": forced}, 60)
        report(f"PyTorch's own {name} call, host us", 1e6 * statistics.median(samples["own"]))
        report(f"forced / own, {name}", paired_ratio(samples, "forced", "own").value)


if __name__ == "__main__":
    before, after = idle_cost()
    report("host time of a call, hook idle / no hook", after / before)
    forcing_cost()
    recording_cost()
