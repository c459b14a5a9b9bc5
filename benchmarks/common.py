"""What the benchmarks share. Their timers are torch's own, independent of convscope's."""

from __future__ import annotations

import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from convscope import Problem
from convscope.native import versions

T = TypeVar("T")
Work = Callable[[], object]
Block = Callable[[], AbstractContextManager[object]]
CYCLES_PER_SECOND = 2e9  # an upper bound is enough
STEPS_PAST_FINGERPRINTS = 40
LEAST_TURNS = 12


class FreshProcesses:
    """New processes for a benchmark's own functions: one call each, with an empty compile cache.

    All finish their imports before the first is used, so none disturbs another's timing.
    """

    def __init__(self, script: str, count: int, setup: str = "import torch") -> None:
        code = (
            f"import json, os, sys; sys.path.insert(0, sys.argv[1]); {setup}; "
            f"import {Path(script).stem} as module; print(flush=True); "
            "name, arguments = json.load(sys.stdin); "
            "print(json.dumps(getattr(module, name)(*arguments)), flush=True); os._exit(0)"
        )
        self._caches = tempfile.TemporaryDirectory()
        self._waiting = [
            subprocess.Popen(
                [sys.executable, "-c", code, str(Path(script).parent)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "CUDA_CACHE_PATH": self.cache(index)},
                text=True,
            )
            for index in range(count)
        ]
        self._importing = list(self._waiting)

    def cache(self, index: int) -> str:
        return f"{self._caches.name}/{index}"

    def wait_for_imports(self) -> None:
        while self._importing:
            stdout = self._importing.pop().stdout
            assert stdout and stdout.readline(), "the process did not start"

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self.wait_for_imports()
        output, _ = self._waiting.pop(0).communicate(json.dumps([function.__name__, arguments]))
        return json.loads(output.splitlines()[-1])


def seconds(work: Work, times: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(times):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / times


def interleaved(sides: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    samples: dict[str, list[T]] = {name: [] for name in sides}
    for turn in range(rounds):
        for name in list(sides)[:: -1 if turn % 2 else 1]:
            samples[name].append(sides[name]())
    return samples


class Median(NamedTuple):
    """`margin` is half the width of its 95% interval, by ranks, which assumes no distribution."""

    value: float
    margin: float


def paired_ratio(samples: Mapping[str, list[float]], name: str, base: str) -> Median:
    """Of the ratios within each turn, which the host's slow spells mostly leave alone."""
    ratios = sorted(a / b for a, b in zip(samples[name], samples[base], strict=True))
    outside = max(int((len(ratios) - 1.96 * math.sqrt(len(ratios)) - 1) / 2), 0)
    return Median(statistics.median(ratios), (ratios[-1 - outside] - ratios[outside]) / 2)


def step_ms(step: Work, block: Block) -> float:
    """The first step after entering the block is not timed."""
    with block():
        step()
        return 1000 * seconds(step, 2)


def steps_in_turn(step: Work, blocks: Mapping[str, Block], rounds: int = 6) -> dict[str, float]:
    """The median step in each block."""
    sides = {name: partial(step_ms, step, block) for name, block in blocks.items()}
    samples = interleaved(sides, rounds)
    return {f"{name}, ms": statistics.median(times) for name, times in samples.items()}


def steps_until_precise(
    step: Work, blocks: Mapping[str, Block], precision: float, most_seconds: float
) -> dict[str, list[float]]:
    """Each block's steps, in turns of every order, until all their ratios are known so precisely.

    When it ends depends on the margins and the clock alone, never on which side leads.
    """
    samples: dict[str, list[float]] = {name: [] for name in blocks}
    deadline = time.monotonic() + most_seconds
    while True:
        for name in itertools.chain(*itertools.permutations(blocks)):
            samples[name].append(step_ms(step, blocks[name]))
        pairs = itertools.combinations(blocks, 2)
        is_precise = all(paired_ratio(samples, b, a).margin <= precision for a, b in pairs)
        turns = min(map(len, samples.values()))
        if turns >= LEAST_TURNS and (is_precise or time.monotonic() > deadline):
            return samples


def peak_mib(work: Work) -> float:
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() / 2**20


def device_us(work: Work) -> float:
    """The median device time of a call. The GPU sleeps while the host queues a batch of them."""
    work()
    once = seconds(work)
    batch = min(max(int(1e-3 / once), 1), 20)
    samples = []
    for _ in range(7):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        torch.cuda._sleep(int(CYCLES_PER_SECOND * (min(once, 1e-3) * batch * 2 + 5e-4)))  # type: ignore[no-untyped-call]
        start.record()
        for _ in range(batch):
            work()
        end.record()
        end.synchronize()
        samples.append(1000 * start.elapsed_time(end) / batch)
    return float(statistics.median(samples))


def real_call(p: Problem) -> Work:
    """PyTorch's own call for this pass, under the problem's flags."""
    torch.backends.cudnn.deterministic = p.deterministic
    versions.set_conv_precision("tf32" if p.allow_tf32 else "ieee")
    layout = torch.contiguous_format
    if p.layout == "channels_last":
        layout = torch.channels_last if len(p.input) == 4 else torch.channels_last_3d
    x, w, grad = (
        torch.empty(
            shape, device="cuda", dtype=getattr(torch, p.dtype), memory_format=layout
        ).uniform_(-0.1, 0.1)
        for shape in (p.input, p.weight, p.output)
    )
    rest = (p.stride, p.padding, p.dilation, p.transposed, p.output_padding, p.groups)
    if p.pass_ == "forward":
        bias = x.new_ones(p.output[1]) if p.bias else None
        return lambda: torch.convolution(x, w, bias, *rest)
    mask = [p.pass_ == "backward_data", p.pass_ == "backward_filter", bool(p.bias)]
    return lambda: torch.ops.aten.convolution_backward(grad, x, w, p.output[1:2], *rest, mask)


def convolution_us(step: Work, with_bias: bool = True, steps: int = 2) -> float:
    """A step's device time in the convolution operators, copies included, by torch.profiler."""
    with torch.profiler.profile() as profiler:
        seconds(step, steps)
    total = 0.0
    for event in profiler.events():
        if event.name in ("aten::_convolution", "aten::convolution_backward"):
            bias = [c for c in event.cpu_children if c.name in ("aten::add_", "aten::sum")]
            total += event.device_time_total - (
                0 if with_bias else sum(c.device_time_total for c in bias)
            )
    return total / steps


def report(name: str, value: float) -> None:
    print(f"{name:<64}{value:>10.3f}", flush=True)


def on_fresh_thread(work: Callable[[], T]) -> T:
    """With an empty plan cache, which the backward shares."""

    def run() -> T:
        with torch.autograd.set_multithreading_enabled(False):
            return work()

    with ThreadPoolExecutor(1) as fresh:
        return fresh.submit(run).result()


def much_slower(time_us: float, peer_us: float) -> bool:
    return time_us - peer_us > max(0.03 * peer_us, 1.0)
