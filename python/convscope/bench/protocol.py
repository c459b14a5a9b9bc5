"""What a bench can be asked, and what it answers. Local, remote and fake benches implement it."""

from __future__ import annotations

from typing import Protocol, TypeVar

import msgspec

from convscope.results.candidates import Knob
from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.ids import AlgorithmId, Selector
from convscope.values.problem import Problem
from convscope.values.words import Chosen, Status

T = TypeVar("T")

# An algorithm that takes longer is timed once.
LONGEST_RUN_US = 500_000.0


class Failed(Exception):
    """One request failed. The search may go on with the next."""

    def __init__(self, status: Status, detail: str) -> None:
        super().__init__(detail)
        self.status = status  # refused, skipped, crashed or hung
        self.detail = detail


class OutOfTime(Failed):
    """Which says nothing about the algorithm."""

    def __init__(self) -> None:
        super().__init__(Status.SKIPPED, "the time limit was reached")


class ShortOfMemory(Failed):
    """It failed while something else held much of the GPU's memory, so it may work another time."""

    def __init__(self, detail: str) -> None:
        super().__init__(Status.REFUSED, detail)


class Offer(msgspec.Struct, frozen=True):
    """A listed algorithm, with the conclusions of csrc/cudnn/policy.h."""

    id: AlgorithmId
    notes: tuple[str, ...] = ()
    ranks: tuple[tuple[str, int], ...] = ()
    refusal: str | None = None
    workspace: int | None = None
    allowed: bool = True
    reason: str | None = None  # why PyTorch would not pick it
    turn: int | None = None  # benchmark=False tries the lowest first


class Listing(msgspec.Struct, frozen=True):
    backend: str  # PyTorch's, for this problem
    candidates: tuple[Offer, ...]
    absence: str | None = None  # why cuDNN's are missing


class EngineOffer(msgspec.Struct, frozen=True):
    id: AlgorithmId
    notes: tuple[str, ...] = ()
    knobs: tuple[Knob, ...] = ()
    refusal: str | None = None
    exclusion: str | None = None  # why PyTorch would not pick it


class Built(msgspec.Struct, frozen=True):
    id: AlgorithmId
    notes: tuple[str, ...] = ()
    workspace: int | None = None  # None for routes and native kernels: see Bench.memory


class CheckReply(msgspec.Struct, frozen=True):
    error: float
    fault: str | None = None
    notes: tuple[str, ...] = ()  # what the check found out about the algorithm


class Sampling(msgspec.Struct, frozen=True):
    """See TimerOptions in csrc/gpu/timer.h."""

    samples: int
    budget_us: float
    cold: bool = False
    give_up_us: float = LONGEST_RUN_US
    lose_interest_us: float = LONGEST_RUN_US
    estimate_us: float = 0  # an earlier median, which spares the warm-up


class Timing(msgspec.Struct, frozen=True):
    samples_us: tuple[float, ...]
    host_us: float  # zero if the one sample is only the wait for a slow first run


class LegacyFind(msgspec.Struct, frozen=True):
    id: AlgorithmId
    cudnn_us: float


class Observation(msgspec.Struct, frozen=True):
    backend: str
    algorithm: AlgorithmId | None = None
    chosen: Chosen | None = None
    reason: str | None = None
    tuning_seconds: float = 0
    call_us: float | None = None


class KernelTime(msgspec.Struct, frozen=True):
    name: str
    launches: int
    time_us: float


class Peaks(msgspec.Struct, frozen=True):
    tflops: float
    gbps: float


def decode(text: bytes, kind: type[T]) -> T:
    """The extension's JSON, or the worker's."""
    # A message from a driver, or a file's name in one, can hold any bytes.
    text = text.decode(errors="replace").encode()
    return msgspec.json.decode(text, type=kind, dec_hook=schema.text_subclass)


def encode(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=str)


class Bench(Protocol):
    """Builds, times and checks the candidates for one problem. Any method may raise Failed."""

    problem: Problem
    environment: Environment
    # What went wrong around the algorithms rather than in them, so that results may be missing.
    troubles: list[str]

    def candidates(
        self, *, legacy: bool, route_engines: int, without: tuple[str, ...] = ()
    ) -> Listing:
        """Builds no plan. Each route is listed with that many inner engines or configurations.

        With 0, none is. Nor are those that `without` names.
        """

    def engines(self) -> tuple[EngineOffer, ...]: ...

    def build(self, *, selector: Selector) -> Built: ...

    def check(self, *, algorithm: AlgorithmId) -> CheckReply: ...

    def replay(self, *, algorithm: AlgorithmId, path: str) -> CheckReply:
        """The check of a job's calls, on the tensors that one of them saved."""

    def batch_variance(self, *, algorithm: AlgorithmId, batches: tuple[int, ...]) -> str | None:
        """How a sample's bits depend on these batch sizes or on its position, or None."""

    def time(self, *, algorithm: AlgorithmId, sampling: Sampling) -> Timing: ...

    def time_copy(self, *, tensor: str, sampling: Sampling) -> Timing:
        """Of bringing the input, weight or output over from the other layout."""

    def memory(self, *, algorithm: AlgorithmId) -> int | None:
        """What a route or native kernel holds at its peak, beyond its result. None on the CPU."""

    def legacy_find(self, *, workspace: int) -> tuple[LegacyFind, ...]: ...

    def observe(self, *, benchmark: bool, limit: int, timed: bool) -> Observation:
        """What PyTorch really picks, with an empty plan cache."""

    def kernels(self, *, algorithm: AlgorithmId) -> tuple[KernelTime, ...]: ...

    def peaks(self) -> Peaks:
        """What the GPU reaches on a large matrix product of this type, and on a large copy."""

    def gpu_properties(self) -> str:
        """cuDNN's JSON."""

    def renew(self) -> None:
        """Drops its tensors and plans. New ones can move some times by a few percent."""
