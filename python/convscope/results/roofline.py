"""A timed recording's rows against the GPU's ceilings, as the page plots them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from convscope.rows.row import Convolution, Unshaped
from convscope.values.environment import Environment
from convscope.values.floor import Ceilings, ceilings_of
from convscope.values.problem import bytes_touched, flops

MOST_DOTS = 500  # more would hide one another, and slow the page
FLOOR_KEY = (
    "The floor is computed: the direct method's arithmetic, or each tensor moved once, at the "
    "GPU's ceiling. FFT, Winograd and caches can beat it."
)


def roofline_of(
    rows: Sequence[Convolution | Unshaped], environment: Environment
) -> dict[str, Any] | None:
    total_us = sum(row.total_us or 0 for row in rows)
    dots: list[dict[str, Any]] = []
    dtypes: dict[Ceilings, set[str]] = {}
    for place, row in enumerate(rows):
        time_us = row.device_us or 0
        if isinstance(row, Unshaped) or time_us <= 0 or not (work := flops(row.problem)):
            continue
        dot = {
            "row": place,
            "label": f"{row.layer or ''} {row.problem}".strip(),
            "pass_": row.pass_,
        }
        rates = {"intensity": work / bytes_touched(row.problem), "tflops": work / time_us / 1e6}
        dots.append(dot | rates | {"share": (row.total_us or 0) / total_us})
        if ceilings := ceilings_of(environment, row.problem):
            dtypes.setdefault(ceilings, set()).add(row.problem.dtype)
    roofs = [
        {"label": f"{', '.join(sorted(kinds))}: {c}", "tflops": c.tflops, "tbps": c.gbps / 1e3}
        for c, kinds in dtypes.items()
    ]
    said = [f"Roof for {roof['label']}." for roof in roofs] or ["This GPU's ceilings are unknown."]
    if len(dots) > MOST_DOTS:
        said.append(f"These are the {MOST_DOTS} rows with the most time.")
    dots = sorted(dots, key=lambda dot: -dot["share"])[:MOST_DOTS]  # small ones are drawn on top
    caption = " ".join(["A larger dot takes more of the time.", *said])
    return {"dots": dots, "roofs": roofs, "caption": caption} if dots else None
