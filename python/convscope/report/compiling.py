"""What it takes to compare an eager recording with a compiled one, like for like."""

from __future__ import annotations

from dataclasses import replace

from convscope.results.recording import Recording
from convscope.rows.row import Convolution, Step
from convscope.values.problem import Problem, site_problem
from convscope.values.units import show_duration
from convscope.values.words import KernelKind

BIAS_NOTE = (
    "Inductor adds the bias, and converts layouts, in kernels of its own that are in no layer's "
    "time. So the bias is left out of the times on both sides."
)


def only_one_is_compiled(*sides: object) -> bool:
    recordings = [side for side in sides if isinstance(side, Recording)]
    return sum(bool(r.replaced) or any(row.compiled for row in r) for r in recordings) == 1


def geometry(problem: Problem) -> Problem:
    return problem.replace(
        dtype="float32", layout="contiguous", alignment=32, deterministic=False, allow_tf32=True
    )


def without_bias(recording: Recording) -> Recording:
    def bare(row: Convolution) -> Convolution:
        bias_us = sum(kernel.time_us for kernel in row.kernels if kernel.kind == KernelKind.BIAS)
        return replace(row, device_us=row.device_us - bias_us) if row.device_us else row

    return replace(recording, convolutions=list(map(bare, recording)))


def named_like(recording: Recording, other: Recording) -> Recording:
    """Takes the names off the rows that `other` can only have among its unnamed compiled ones."""

    def shape(row: Convolution) -> Problem:
        return geometry(site_problem(row.problem))

    unnamed = {shape(row) for row in other if row.compiled and row.layer is None}
    if not unnamed:
        return recording
    named = {(row.layer, shape(row)) for row in other}
    rows = [
        replace(row, layer=None)
        if shape(row) in unnamed and (row.layer, shape(row)) not in named
        else row
        for row in recording
    ]
    return replace(recording, convolutions=rows)


def step_change(before: Step, after: Step) -> str:
    """Where the step's time went, since the layers may have had no part in it."""

    def parts(step: Step) -> tuple[float, ...]:
        busy_us, own_us = step.busy_us, step.convolution_us
        return step.wall_us, own_us, max(busy_us - own_us, 0), max(step.wall_us - busy_us, 0)

    whole, own, others, idle = (
        f"{show_duration(old)} to {show_duration(new)}"
        for old, new in zip(parts(before), parts(after), strict=True)
    )
    return (
        f"A step went from {whole}: its convolutions from {own}, other kernels from {others}, "
        f"and the GPU's idle time from {idle}."
    ) + " Other work on the GPU made these unsound." * (
        before.gpu_was_shared or after.gpu_was_shared
    )
