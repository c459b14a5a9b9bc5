"""The kernels behind one algorithm, and how near they come to the GPU's limits."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.problem import Problem, bytes_touched, flops
from convscope.values.table import Result, Table
from convscope.values.units import show_us

# cuDNN does not say what its kernels are for, so they are told apart by name.
_LAYOUT = re.compile(
    r"nchwtonhwc|nhwctonchw|tensortransform|transpose_read|generictranspose|addpadding|slicec|direct_copy|folded|converttensor",
    re.I,
)
_HELPER = re.compile(
    r"^mem(set|cpy)|compute\w*offsets|init_device_workspace|scale\w*tensor|settensor|fillfunctor"
    r"|reducesplitk|splitkreduce|reduce_kernel|_reduce\b|reduce_wgrad|(flip|pack)_filter|catarray|cask_\w*shader",
    re.I,
)
LONGEST_NAME = 200


def kernel_kind(name: str) -> str:
    # ATen's kernels are generic, and say what they do in their template arguments.
    stem = name if "at::native" in name else short_name(name)
    return "layout" if _LAYOUT.search(stem) else "helper" if _HELPER.search(stem) else "convolution"


def _mangled_words(name: str) -> Iterator[str]:
    while length := re.search(r"[0-9]+", name):
        end = length.end() + int(length[0])
        yield name[length.end() : end]
        name = name[end:]


def short_name(name: str) -> str:
    """Without namespaces and arguments, which JSON and CSV keep."""
    if name.startswith("_Z"):  # too long for the profiler to demangle
        words = [word for word in _mangled_words(name) if word[:1].isupper()] or [name]
    else:
        bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
        words = [part.rpartition("::")[2].strip() for part in re.split(r"[<(>,]", bare)]
    # CUTLASS calls every kernel Kernel, and names it in the template argument.
    return (words[1] if words[0] in ("Kernel", "Kernel2") and words[1:] else words[0])[
        :LONGEST_NAME
    ]


@dataclass(frozen=True)
class Kernel:
    name: str
    kind: str  # convolution, layout or helper
    launches: int
    time_us: float  # of all its launches in one call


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
