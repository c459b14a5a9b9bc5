"""The bench in this process. It sets torch's flags and can crash, so it is for the worker."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import msgspec
import torch

from convscope.bench import invariance, measures
from convscope.bench.protocol import (
    Built,
    CheckReply,
    EngineOffer,
    Failed,
    KernelTime,
    LegacyFind,
    Listing,
    Observation,
    Peaks,
    Sampling,
    ShortOfMemory,
    Timing,
    decode,
)
from convscope.native import extension
from convscope.native.flags import Flags, impose_precision
from convscope.rows.fault import Fault
from convscope.values.environment import Environment
from convscope.values.ids import AlgorithmId, Selector
from convscope.values.problem import Problem
from convscope.values.words import Status

if TYPE_CHECKING:
    from convscope.native import _C

CALL_TIMING_US, MOST_TIMED_CALLS = 20_000, 200
# Memory counts as short when others hold more than this share of it...
SHARE_HELD_BY_OTHERS = 0.1
# ...unless the algorithm wants more than this share, which no job would have to spare.
GREEDY_SHARE = 0.25
# With less than this free, loading a kernel or making a handle fails in ways that hide the cause.
SMALLEST_WORKING_MEMORY = 2**30


class _Snapshot(msgspec.Struct, frozen=True):
    convolutions: tuple[Observation, ...]


def _device_is_healthy() -> bool:
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def _failing_as_the_algorithm(method: Callable[..., object]) -> Callable[..., object]:
    """Only the extension's refusals and a broken device are. Any other error is our own."""

    @functools.wraps(method)
    def guarded(self: LocalBench, /, *arguments: object, **keywords: object) -> object:
        try:
            return method(self, *arguments, **keywords)
        except (RuntimeError, extension.module.Refused) as error:
            if not _device_is_healthy():
                raise Failed(Status.CRASHED, str(error).partition("\n")[0]) from None
            if isinstance(error, torch.OutOfMemoryError | extension.module.Refused):
                raise self._refusal(error, keywords.get("algorithm")) from None
            raise

    return guarded


def _timer_options(sampling: Sampling) -> _C.TimerOptions:
    options = msgspec.structs.asdict(sampling)
    del options["estimate_us"]
    return extension.module.TimerOptions(**options)


class LocalBench:
    def __init__(
        self, problem: Problem, device: int, flags: Flags, environment: Environment
    ) -> None:
        flags.impose()
        impose_precision(deterministic=problem.deterministic, allow_tf32=problem.allow_tf32)
        self.problem = problem
        self.environment = environment
        self.troubles: list[str] = []
        self._device = device  # negative for the CPU
        self._workspaces: dict[object, int] = {}
        self.renew()

    def _refusal(self, error: Exception, algorithm: object) -> Failed:
        no_memory = isinstance(error, torch.OutOfMemoryError | extension.module.OutOfMemory)
        detail = "out of memory" if no_memory else str(error)
        if self._device >= 0:
            free, total = torch.cuda.mem_get_info()
            usable = free + torch.cuda.memory_reserved()
            crowded = usable < (1 - SHARE_HELD_BY_OTHERS) * total
            modest = self._workspaces.get(algorithm, 0) < GREEDY_SHARE * total
            starved = isinstance(error, extension.module.Fault) and free < SMALLEST_WORKING_MEMORY
            if crowded and (starved or (no_memory and modest)):
                return ShortOfMemory(detail)
        return Failed(Status.REFUSED, detail)

    def renew(self) -> None:
        self._native = extension.module.Bench(extension.native_problem(self.problem), self._device)

    def candidates(
        self, *, legacy: bool, route_engines: int, without: tuple[str, ...] = ()
    ) -> Listing:
        found = self._native.candidates(legacy=legacy, route_engines=route_engines, without=without)
        return decode(found, Listing)

    def engines(self) -> tuple[EngineOffer, ...]:
        return decode(self._native.engines(), tuple[EngineOffer, ...])

    def build(self, *, selector: Selector) -> Built:
        built = decode(self._native.build(selector), Built)
        self._workspaces[built.id] = built.workspace or 0
        return built

    def check(self, *, algorithm: AlgorithmId) -> CheckReply:
        return decode(self._native.check(algorithm), CheckReply)

    def replay(self, *, algorithm: AlgorithmId, path: str) -> CheckReply:
        return decode(self._native.replay(algorithm, Fault.open(path).operands()), CheckReply)

    def batch_variance(self, *, algorithm: AlgorithmId, batches: tuple[int, ...]) -> str | None:
        device = torch.device("cpu") if self._device < 0 else torch.device("cuda", self._device)
        return invariance.batch_variance(self.problem, algorithm, batches, device)

    def time(self, *, algorithm: AlgorithmId, sampling: Sampling) -> Timing:
        options = _timer_options(sampling)
        return decode(self._native.time(algorithm, options, sampling.estimate_us), Timing)

    def time_copy(self, *, tensor: str, sampling: Sampling) -> Timing:
        return decode(self._native.time_copy(tensor, _timer_options(sampling)), Timing)

    def memory(self, *, algorithm: AlgorithmId) -> int | None:
        if self._device < 0:
            return None
        return measures.peak_memory(lambda: self._native.run(algorithm, 1), self.problem)

    def legacy_find(self, *, workspace: int) -> tuple[LegacyFind, ...]:
        free, _ = torch.cuda.mem_get_info()
        return decode(self._native.legacy_find(min(workspace, free // 2)), tuple[LegacyFind, ...])

    def observe(self, *, benchmark: bool, limit: int, timed: bool) -> Observation:
        extension.attach()
        torch.backends.cudnn.benchmark = benchmark
        torch.backends.cudnn.benchmark_limit = limit
        with ThreadPoolExecutor(1) as fresh:  # a new thread has an empty plan cache
            return fresh.submit(self._first_call, timed).result()

    def _first_call(self, timed: bool) -> Observation:
        if self._device >= 0:
            torch.cuda.set_device(self._device)
        recorder = extension.module.Recorder()
        recorder.open()
        try:
            self._native.run_pytorch(1)
        finally:
            recorder.close()
        row = decode(recorder.snapshot_json(), _Snapshot).convolutions[0]
        if not timed:
            return row
        once = self._native.run_pytorch(1)
        times = min(int(CALL_TIMING_US / once), MOST_TIMED_CALLS)
        call_us = self._native.run_pytorch(times) if times > 1 else once
        return msgspec.structs.replace(row, call_us=call_us)

    def kernels(self, *, algorithm: AlgorithmId) -> tuple[KernelTime, ...]:
        return measures.kernels_of(lambda times: self._native.run(algorithm, times))

    def launch_for_profiler(self, *, algorithm: AlgorithmId, times: int) -> None:
        """A profiler that starts with the process paused sees these launches and no others."""
        self._native.run(algorithm, 1)
        if self._device < 0:
            return
        with torch.cuda.profiler.profile():
            for _ in range(times):
                with torch.cuda.nvtx.range("{}", algorithm):
                    self._native.run(algorithm, 1)

    def peaks(self) -> Peaks:
        return measures.peaks(self.problem.dtype, self.problem.allow_tf32)

    def gpu_properties(self) -> str:
        return extension.module.device_properties_json(self._device)


for _name, _method in list(vars(LocalBench).items()):
    if not _name.startswith("_") and _name != "renew":  # which runs no algorithm
        setattr(LocalBench, _name, _failing_as_the_algorithm(_method))
