"""Measurements that the worker makes with torch's own tools."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable

import torch

from convscope.bench.protocol import KernelTime, Peaks
from convscope.errors import Error
from convscope.native import versions
from convscope.values.problem import ELEMENT_BYTES, PASSES, Problem

PROFILED_LAUNCHES = 5
PROFILE_ATTEMPTS = 3
COPY_BYTES = 2**29  # far larger than any L2
MATRIX_SIDE = 8192


def convolve(
    p: Problem, x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    geometry = p.stride, p.padding, p.dilation, p.transposed, p.output_padding, p.groups
    return torch.convolution(x, w, bias, *geometry)


def peak_memory(run: Callable[[], object], problem: Problem) -> int:
    run()  # cuBLAS and cuFFT keep what they allocate on first use
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    peak: int = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    result = (problem.output, problem.input, problem.weight)[PASSES.index(problem.pass_)]
    return max(0, peak - math.prod(result) * ELEMENT_BYTES[problem.dtype])


def device_events(run: Callable[[], object]) -> list[tuple[str, float]]:
    """The kernels, copies and fills that `run` launches, in order, each with its microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run()
        torch.cuda.synchronize()
    events = [e for e in profiler.events() if e.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events]


def kernels_of(run: Callable[[int], float]) -> tuple[KernelTime, ...]:
    """For each distinct kernel: its launches and total time in one call."""
    run(1)
    for _ in range(PROFILE_ATTEMPTS):
        times: dict[str, list[float]] = {}
        for name, microseconds in device_events(lambda: run(PROFILED_LAUNCHES)):
            times.setdefault(name, []).append(microseconds)
        # The profiler sometimes drops events, which shows as an uneven count.
        if times and not any(len(seen) % PROFILED_LAUNCHES for seen in times.values()):
            return tuple(
                KernelTime(name, len(seen) // PROFILED_LAUNCHES, sum(seen) / PROFILED_LAUNCHES)
                for name, seen in times.items()
            )
    raise Error("torch.profiler lost kernel events. Another profiler may be running.")


def _seconds(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(7)]  # type: ignore[no-untyped-call]
    for mark in marks:
        work()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks[1:], marks[2:]))) / 1e3


@functools.cache
def peaks(dtype: str, allow_tf32: bool) -> Peaks:
    """What this GPU reaches on a large matrix product and a large copy."""
    before = versions.matmul_precision()
    versions.set_matmul_precision("tf32" if allow_tf32 else "ieee")
    try:
        matrix = torch.randn(MATRIX_SIDE, MATRIX_SIDE, device="cuda", dtype=getattr(torch, dtype))
        product = _seconds(lambda: matrix @ matrix.T)
    finally:
        versions.set_matmul_precision(before)
    source, target = torch.ones(2, COPY_BYTES, device="cuda", dtype=torch.uint8)
    copy = _seconds(lambda: target.copy_(source))
    return Peaks(tflops=2 * MATRIX_SIDE**3 / product / 1e12, gbps=2 * COPY_BYTES / copy / 1e9)
