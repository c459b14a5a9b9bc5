"""The bench in a worker process, with limits on how long anything may take."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time as clock
from collections.abc import Callable, Iterator, Mapping
from typing import Concatenate, ParamSpec, TypeVar, cast

import msgspec

from convscope.bench import wire
from convscope.bench.client import Worker
from convscope.bench.protocol import Bench, Failed, OutOfTime, ShortOfMemory, decode, encode
from convscope.bench.turns import watched_turn
from convscope.native.flags import Flags
from convscope.results.problem_files import Job
from convscope.rows.row import may_use_mkldnn
from convscope.values.defaults import HANG_SECONDS
from convscope.values.problem import as_text_fields
from convscope.values.words import Status

P = ParamSpec("P")
R = TypeVar("R")

RUNS_IN_A_CHECK = 3
RUNS_FOR_BATCHES = 20


def flags_for(job: Job) -> Flags:
    """This process's, and those that the job's own layers were recorded under."""
    flags = Flags.current()
    if job.rows and not any(row.cudnn_enabled for row in job.rows):
        flags = dataclasses.replace(flags, cudnn_enabled=False)
    if len(kernels := {row.depthwise_kernel for row in job.rows}) == 1 and "auto" not in kernels:
        flags = dataclasses.replace(flags, depthwise_kernel=kernels.pop())
    if job.rows and not any(map(may_use_mkldnn, job.rows)):
        flags = dataclasses.replace(flags, mkldnn_enabled=False)
    return flags


def _forwarded(
    method: Callable[Concatenate[Bench, P], R], runs: int = 1
) -> Callable[Concatenate[RemoteBench, P], R]:
    """The protocol's own method, carried out in the worker. It may take `runs` times as long."""

    def forward(self: RemoteBench, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        reply = self._ask(method.__name__, keywords, runs * self.patience)
        return cast(R, decode(reply, wire.types_of(method.__name__)["return"]))

    return forward


class RemoteBench:
    def __init__(
        self, worker: Worker, job: Job, patience: float = HANG_SECONDS, deadline: float = math.inf
    ) -> None:
        self.problem = job.problem
        self.environment = worker.environment
        self.troubles: list[str] = []
        self._worker = worker
        self._fields, self._flags = as_text_fields(job.problem), flags_for(job)
        self.patience = patience  # seconds after which a request counts as hung
        self.deadline = deadline  # on time.monotonic; nothing runs past it

    def _note(self, trouble: str) -> None:
        if trouble not in self.troubles:
            self.troubles.append(trouble)

    def ask_once(self, request: wire.Ask, patience: float) -> bytes:
        restart = 0 if self._worker.is_ready() else self._worker.start_seconds
        if clock.monotonic() + restart >= self.deadline:
            raise OutOfTime
        self._worker.ensure_running()
        left = self.deadline - clock.monotonic()
        try:
            return self._worker.exchange(request, min(patience, left))
        except ShortOfMemory:
            self._note("GPU memory was short")
            raise
        except Failed as failure:
            if failure.status == Status.HUNG:
                if left < patience:
                    raise OutOfTime from None
                self._note(f"the worker gave no answer in {patience:.3g} s")
            raise

    def _ask(self, method: str, keywords: Mapping[str, object], patience: float) -> bytes:
        arguments = {name: msgspec.Raw(encode(value)) for name, value in keywords.items()}
        request = wire.Ask(self._fields, self._flags, method, arguments)
        try:
            return self.ask_once(request, patience)
        except Failed as failure:
            if failure.status != Status.CRASHED:
                raise
            # The system may have killed it, or an earlier candidate may have left it to die. Only
            # a second crash, in a fresh worker, is this one's doing.
            reply = self.ask_once(request, patience)
            self._note(f"{failure.detail}, and was replaced")
            return reply

    candidates = _forwarded(Bench.candidates)
    engines = _forwarded(Bench.engines)
    build = _forwarded(Bench.build)
    check = _forwarded(Bench.check, RUNS_IN_A_CHECK)
    replay = _forwarded(Bench.replay, RUNS_IN_A_CHECK)
    batch_variance = _forwarded(Bench.batch_variance, RUNS_FOR_BATCHES)
    time = _forwarded(Bench.time)
    time_copy = _forwarded(Bench.time_copy)
    memory = _forwarded(Bench.memory)
    legacy_find = _forwarded(Bench.legacy_find)
    observe = _forwarded(Bench.observe)
    kernels = _forwarded(Bench.kernels)
    peaks = _forwarded(Bench.peaks)
    gpu_properties = _forwarded(Bench.gpu_properties)
    renew = _forwarded(Bench.renew)


@contextlib.contextmanager
def timing_bench(worker: Worker, job: Job, patience: float = HANG_SECONDS) -> Iterator[Bench]:
    """A bench whose turn it is on the device. Its troubles are complete after the block."""
    bench = RemoteBench(worker, job, patience)
    with watched_turn(worker.uuid, bench.troubles):
        yield bench
