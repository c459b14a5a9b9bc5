"""A timed recording's rows against the GPU's ceilings, as the page plots them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypedDict

from convscope.rows.row import Convolution, Unshaped
from convscope.values.environment import Environment
from convscope.values.floor import Ceilings, Floor, ceilings_of, floor
from convscope.values.problem import bytes_touched, flops

MOST_DOTS = 500  # more would hide one another, and slow the page
FLOOR_KEY = (
    "The floor is computed: the direct method's arithmetic, or each tensor moved once, at the "
    "GPU's ceiling. FFT, Winograd and caches can beat it."
)


class Dot(TypedDict):
    row: int
    label: str
    pass_: str
    intensity: float  # FLOP for each byte
    tflops: float
    share: float


class Roof(TypedDict):
    label: str
    tflops: float
    tbps: float


class Roofline(TypedDict):
    dots: list[Dot]
    roofs: list[Roof]
    caption: str


def floor_of(row: Convolution | Unshaped, environment: Environment) -> Floor | None:
    if isinstance(row, Unshaped) or not row.device_us:
        return None
    ceilings = ceilings_of(environment, row.problem)
    return floor(row.problem, ceilings) if ceilings else None


def roofline_of(
    rows: Sequence[Convolution | Unshaped], environment: Environment
) -> Roofline | None:
    total_us = sum(row.total_us or 0 for row in rows)
    dots: list[Dot] = []
    dtypes: dict[Ceilings, set[str]] = {}
    for place, row in enumerate(rows):
        time_us = row.device_us or 0
        if isinstance(row, Unshaped) or time_us <= 0 or not (work := flops(row.problem)):
            continue
        dots.append(
            Dot(
                row=place,
                label=f"{row.layer or ''} {row.problem}".strip(),
                pass_=row.pass_,
                intensity=work / bytes_touched(row.problem),
                tflops=work / time_us / 1e6,
                share=(row.total_us or 0) / total_us,
            )
        )
        if ceilings := ceilings_of(environment, row.problem):
            dtypes.setdefault(ceilings, set()).add(row.problem.dtype)
    roofs = [
        Roof(label=f"{', '.join(sorted(names))}: {top}", tflops=top.tflops, tbps=top.gbps / 1e3)
        for top, names in dtypes.items()
    ]
    said = [f"Roof for {roof['label']}." for roof in roofs] or ["This GPU's ceilings are unknown."]
    if len(dots) > MOST_DOTS:
        said.append(f"These are the {MOST_DOTS} rows with the most time.")
    dots = sorted(dots, key=lambda dot: -dot["share"])[:MOST_DOTS]  # small ones are drawn on top
    caption = " ".join(["A larger dot takes more of the time.", *said])
    return Roofline(dots=dots, roofs=roofs, caption=caption) if dots else None
