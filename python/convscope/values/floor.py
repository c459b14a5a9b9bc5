"""The least time that a GPU's arithmetic and memory allow a problem. It is computed, not timed."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from convscope.values.environment import Environment, Hardware
from convscope.values.problem import Problem, bytes_touched, flops
from convscope.values.words import Bound, CeilingSource


@dataclass(frozen=True)
class Ceilings:
    """A GPU's limits for one type of number.

    tflops, compute_source: arithmetic in TFLOP/s, and whether that is measured or derived.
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
    source: whether that ceiling is measured or derived.
    """

    time_us: float
    bound: Bound
    source: CeilingSource


class _Rates(NamedTuple):
    """One multiprocessor's operations in a clock, without sparsity and with float32 sums."""

    float32: int  # on plain cores
    float64: int
    float16: int
    tf32: int  # without such tensor cores, which came with bfloat16's: zero


# An architecture that is not here has the rates of the one before it, in its own generation.
_RATES = {
    50: _Rates(256, 8, 256, 0),
    60: _Rates(128, 64, 256, 0),
    61: _Rates(256, 8, 256, 0),
    70: _Rates(128, 64, 1024, 0),
    75: _Rates(128, 4, 1024, 0),
    80: _Rates(128, 128, 2048, 1024),
    86: _Rates(256, 4, 1024, 512),
    90: _Rates(256, 256, 4096, 2048),
    100: _Rates(256, 128, 8192, 4096),
    103: _Rates(256, 4, 8192, 4096),
    120: _Rates(256, 4, 1024, 512),
}
# A ceiling that is too high only makes a floor less tight. So a new generation gets the best rates,
# and a model that is slower than its architecture, and not named here, still gets a true floor.
_BEST_RATES = _Rates(*map(max, *_RATES.values()))
_TENSOR_CORE_SHARES = {
    re.compile(r"\b(GTX 16\d\d|MX[45]50|T\d{3,4})\b"): 1 / 4,  # which have none
    re.compile(r"\bH20\b"): 1 / 4,
    re.compile(r"\b(GeForce|A10G|L40|L20)\b"): 1 / 2,
}
# A large matrix product in half precision, and a large copy.
_MEASURED = {"NVIDIA H200": Ceilings(790, 4200)}
# From datasheets, for files that have only a GPU's name: traces, and earlier releases' recordings.
_BY_NAME = {
    "NVIDIA B200": Hardware(100, 148, 1965, 7700),
    "NVIDIA GH200 480GB": Hardware(90, 132, 1980, 4023),
    "NVIDIA H200": Hardware(90, 132, 1980, 4800),
    "NVIDIA H200 NVL": Hardware(90, 132, 1785, 4800),
    "NVIDIA H100 80GB HBM3": Hardware(90, 132, 1980, 3350),
    "NVIDIA H100 NVL": Hardware(90, 132, 1785, 3900),
    "NVIDIA H100 PCIe": Hardware(90, 114, 1755, 2000),
    "NVIDIA A100-SXM4-80GB": Hardware(80, 108, 1410, 2039),
    "NVIDIA A100-SXM4-40GB": Hardware(80, 108, 1410, 1555),
    "NVIDIA A100 80GB PCIe": Hardware(80, 108, 1410, 1935),
    "NVIDIA A100-PCIE-40GB": Hardware(80, 108, 1410, 1555),
    "NVIDIA L40S": Hardware(89, 142, 2520, 864),
    "NVIDIA L4": Hardware(89, 58, 2040, 300),
    "NVIDIA RTX A6000": Hardware(86, 84, 1800, 768),
    "NVIDIA A40": Hardware(86, 84, 1740, 696),
    "NVIDIA A10": Hardware(86, 72, 1695, 600),
    "NVIDIA A10G": Hardware(86, 80, 1710, 600),
    "NVIDIA GeForce RTX 5090": Hardware(120, 170, 2407, 1792),
    "NVIDIA GeForce RTX 4090": Hardware(89, 128, 2520, 1008),
    "NVIDIA GeForce RTX 3090": Hardware(86, 82, 1695, 936),
    "Tesla V100-SXM2-16GB": Hardware(70, 80, 1530, 900),
    "Tesla V100-SXM2-32GB": Hardware(70, 80, 1530, 900),
    "Tesla T4": Hardware(75, 40, 1590, 320),
}


def _per_clock(gpu: str, architecture: int, problem: Problem) -> float:
    kin = [known for known in _RATES if architecture // 10 * 10 <= known <= architecture]
    rates = _RATES[max(kin)] if kin else _BEST_RATES
    if problem.dtype == "float64":
        return rates.float64
    named = (part for model, part in _TENSOR_CORE_SHARES.items() if model.search(gpu))
    tensor = {
        "float16": rates.float16,
        "bfloat16": rates.float16 if rates.tf32 else 0,
        "float32": rates.tf32 if problem.allow_tf32 else 0,
    }[problem.dtype]
    return max(tensor * next(named, 1), rates.float32)


def ceilings_of(environment: Environment, problem: Problem) -> Ceilings | None:
    """For the problem's type of number. None if the GPU's hardware is not known."""
    gpu = environment.gpu or ""
    hardware, measured = environment.hardware or _BY_NAME.get(gpu), _MEASURED.get(gpu)
    if not hardware or min(hardware.multiprocessors, hardware.mhz, hardware.gbps) <= 0:
        return None
    if measured and problem.dtype in ("float16", "bfloat16"):
        return measured
    clocks = hardware.multiprocessors * hardware.mhz / 1e6
    tflops = float(f"{clocks * _per_clock(gpu, hardware.architecture, problem):.3g}")
    if measured:
        return Ceilings(tflops, measured.gbps, CeilingSource.DERIVED)
    return Ceilings(tflops, hardware.gbps, CeilingSource.DERIVED, CeilingSource.DERIVED)


def floor(problem: Problem, ceilings: Ceilings) -> Floor:
    compute_us = flops(problem) / ceilings.tflops / 1e6
    memory_us = bytes_touched(problem) / ceilings.gbps / 1e3
    if compute_us >= memory_us:
        return Floor(compute_us, Bound.COMPUTE, ceilings.compute_source)
    return Floor(memory_us, Bound.MEMORY, ceilings.memory_source)


def floor_in(environment: Environment, problem: Problem) -> Floor | None:
    ceilings = ceilings_of(environment, problem)
    return floor(problem, ceilings) if ceilings else None
