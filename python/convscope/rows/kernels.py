"""The kernels behind one algorithm, and how near they come to the GPU's limits."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from convscope.rows.kernel_names import kind_of, short_name, sums_parts
from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.problem import Problem, bytes_touched, flops
from convscope.values.table import Result, Table
from convscope.values.units import show_us
from convscope.values.words import KernelKind


def kernel_kind(name: str) -> KernelKind:
    """The three kinds that `profile --kernels` has: convolution, layout and helper."""
    kind = kind_of(name)
    if kind in (KernelKind.LAYOUT, KernelKind.PADDING):
        return KernelKind.LAYOUT
    adds = sums_parts(name) or "CUDAFunctor_add" in name  # partial results, or the bias
    return kind if kind == KernelKind.CONVOLUTION and not adds else KernelKind.HELPER


@dataclass(frozen=True)
class Kernel:
    """One kernel of one call.

    name: in full, as the profiler gives it.
    kind: convolution, layout, padding, bias or other. A profile has convolution, layout or helper.
    launches: in one call. In a recording this is the mean, so it may be a fraction.
    time_us: of all its launches in one call. In a recording, kernels that ran at the same time
        share that time, so that a row's kernels add up to its `device_us`.
    """

    name: str
    kind: KernelKind
    launches: int | float
    time_us: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", KernelKind(self.kind))


@dataclass(frozen=True)
class RowTime:
    """What `Convolution.with_time` takes.

    calls: how many were timed.
    device_us: the mean of one call.
    kernels: likewise means, in the order first launched.
    usual_kernels: those of the commonest call, so without the autotuner's trials.
    """

    calls: int
    device_us: float
    kernels: tuple[Kernel, ...]
    usual_kernels: tuple[Kernel, ...]


def time_by_kind(kernels: Iterable[Kernel]) -> dict[KernelKind, float]:
    """Microseconds of one call, for the kinds that occur."""
    times: dict[KernelKind, float] = {}
    for kernel in kernels:
        times[kernel.kind] = times.get(kernel.kind, 0.0) + kernel.time_us
    return times


@dataclass(repr=False)
class KernelProfile(Result):
    environment: Environment
    problem: Problem
    algorithm: str
    time_us: float
    kernels: list[Kernel]
    ceiling_tflops: float
    ceiling_gbps: float
    fault: str | None = None

    @property
    def tflops(self) -> float:
        return flops(self.problem) / self.time_us / 1e6

    @property
    def gbps(self) -> float:
        return bytes_touched(self.problem) / self.time_us / 1e3

    def to_dict(self) -> dict[str, Any]:
        return {**schema.to_data(self), "tflops": self.tflops, "gbps": self.gbps}

    def _flat_rows(self) -> list[dict[str, Any]]:
        shared = {**self.problem.to_dict(), "algorithm": self.algorithm}
        return [
            shared | {f"kernel_{k}": v for k, v in schema.to_data(kernel).items()}
            for kernel in self.kernels
        ]

    def _tables(self) -> list[Table]:
        total = sum(kernel.time_us for kernel in self.kernels) or 1
        rows = [
            [
                short_name(k.name),
                k.kind,
                str(k.launches),
                show_us(k.time_us),
                f"{k.time_us / total:.0%}",
            ]
            for k in self.kernels
        ]
        notes = [
            f"Compute: {self.tflops:,.1f} TFLOP/s, {self.tflops / self.ceiling_tflops:.0%} of the "
            f"{self.ceiling_tflops:,.0f} measured for a large matrix product.",
            f"Memory: {self.gbps:,.0f} GB/s, {self.gbps / self.ceiling_gbps:.0%} of the "
            f"{self.ceiling_gbps:,.0f} measured for a large copy.",
            "Both count the direct method with each tensor touched once. Kinds go by kernel name.",
        ]
        title = (
            f"{self.problem}: {self.algorithm} takes {show_us(self.time_us)} us, "
            f"measured on {self.environment}."
        )
        wrong = [f"WRONG: {self.fault}."] if self.fault else []
        return [Table(title, ["kernel", "kind", "launches", "us", "share"], rows, wrong + notes)]


@dataclass(repr=False)
class KernelProfiles(Result):
    results: list[KernelProfile]

    def to_dict(self) -> dict[str, Any]:
        return {"results": [result.to_dict() for result in self.results]}

    def _flat_rows(self) -> list[dict[str, Any]]:
        return [row for result in self.results for row in result._flat_rows()]

    def _tables(self) -> list[Table]:
        return [table for result in self.results for table in result._tables()]
