"""The least time that a GPU's arithmetic and memory allow a problem. It is computed, not timed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from convscope.values.problem import Problem, bytes_touched, flops
from convscope.values.words import Bound, CeilingSource


@dataclass(frozen=True)
class Ceilings:
    """A GPU's limits for one type of number.

    tflops, compute_source: arithmetic in TFLOP/s, and whether that is measured or a datasheet's.
    gbps, memory_source: memory traffic in GB/s, likewise.
    """

    tflops: float
    gbps: float
    compute_source: CeilingSource = CeilingSource.MEASURED
    memory_source: CeilingSource = CeilingSource.MEASURED

    def __str__(self) -> str:
        return (
            f"{self.tflops:,g} TFLOP/s ({self.compute_source}) and "
            f"{self.gbps:,g} GB/s ({self.memory_source})"
        )


@dataclass(frozen=True)
class Floor:
    """For the direct method, with each tensor touched once. FFT, Winograd and caches can beat it.

    time_us: of one call.
    bound: compute or memory, whichever takes longer.
    source: whether that ceiling is measured or a datasheet's.
    """

    time_us: float
    bound: Bound
    source: CeilingSource


class _Datasheet(NamedTuple):
    """TFLOP/s without sparsity and with float32 sums; None where there is no such unit."""

    float16: float
    bfloat16: float | None
    tf32: float | None
    float32: float
    float64: float | None
    gbps: float


# By the name that CUDA gives, since models of one family differ by up to half.
_DATASHEETS = {
    "NVIDIA B200": _Datasheet(2250, 2250, 1100, 75, 37, 7700),
    "NVIDIA H200": _Datasheet(989, 989, 495, 67, 67, 4800),
    "NVIDIA H200 NVL": _Datasheet(835, 835, 418, 60, 60, 4800),
    "NVIDIA H100 80GB HBM3": _Datasheet(989, 989, 495, 67, 67, 3350),
    "NVIDIA H100 NVL": _Datasheet(835, 835, 418, 60, 60, 3900),
    "NVIDIA H100 PCIe": _Datasheet(756, 756, 378, 51, 51, 2000),
    "NVIDIA A100-SXM4-80GB": _Datasheet(312, 312, 156, 19.5, 19.5, 2039),
    "NVIDIA A100-SXM4-40GB": _Datasheet(312, 312, 156, 19.5, 19.5, 1555),
    "NVIDIA A100 80GB PCIe": _Datasheet(312, 312, 156, 19.5, 19.5, 1935),
    "NVIDIA A100-PCIE-40GB": _Datasheet(312, 312, 156, 19.5, 19.5, 1555),
    "NVIDIA L40S": _Datasheet(362, 362, 183, 91.6, None, 864),
    "NVIDIA L4": _Datasheet(121, 121, 60, 30.3, None, 300),
    "NVIDIA A40": _Datasheet(150, 150, 75, 37.4, None, 696),
    "NVIDIA A10": _Datasheet(125, 125, 62.5, 31.2, None, 600),
    "NVIDIA GeForce RTX 5090": _Datasheet(210, 210, 105, 105, None, 1792),
    "NVIDIA GeForce RTX 4090": _Datasheet(165, 165, 82.6, 82.6, None, 1008),
    "NVIDIA GeForce RTX 3090": _Datasheet(71, 71, 35.6, 35.6, None, 936),
    "Tesla V100-SXM2-16GB": _Datasheet(125, None, None, 15.7, 7.8, 900),
    "Tesla V100-SXM2-32GB": _Datasheet(125, None, None, 15.7, 7.8, 900),
    "Tesla T4": _Datasheet(65, None, None, 8.1, None, 320),
}
# A large matrix product in half precision, and a large copy.
_MEASURED = {"NVIDIA H200": Ceilings(790, 4200)}


def ceilings_of(gpu: str | None, problem: Problem) -> Ceilings | None:
    """For the problem's type of number. None for a GPU, or a part of one, that is not listed."""
    if gpu not in _DATASHEETS:
        return None
    sheet, measured = _DATASHEETS[gpu], _MEASURED.get(gpu)
    if measured and problem.dtype in ("float16", "bfloat16"):
        return measured
    tflops = {
        "float16": sheet.float16,
        "bfloat16": sheet.bfloat16,
        "float32": sheet.tf32 if problem.allow_tf32 and sheet.tf32 else sheet.float32,
        "float64": sheet.float64,
    }[problem.dtype]
    if tflops is None:
        return None
    if measured:
        return Ceilings(tflops, measured.gbps, CeilingSource.DATASHEET)
    return Ceilings(tflops, sheet.gbps, CeilingSource.DATASHEET, CeilingSource.DATASHEET)


def floor(problem: Problem, ceilings: Ceilings) -> Floor:
    compute_us = flops(problem) / ceilings.tflops / 1e6
    memory_us = bytes_touched(problem) / ceilings.gbps / 1e3
    if compute_us >= memory_us:
        return Floor(compute_us, Bound.COMPUTE, ceilings.compute_source)
    return Floor(memory_us, Bound.MEMORY, ceilings.memory_source)
