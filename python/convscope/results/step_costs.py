"""What each row of a recording costs in one step."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from convscope.results.recording import Recording
from convscope.rows.kernels import time_by_kind
from convscope.rows.row import Convolution, Unshaped
from convscope.values.floor import Floor, floor_in
from convscope.values.words import KernelKind


@dataclass(frozen=True)
class Cost:
    """Times are those of all the row's calls in a step."""

    row: Convolution | Unshaped
    time_us: float | None = None
    kinds: dict[KernelKind, float] = field(default_factory=dict)
    floor: Floor | None = None
    half_floor_us: float = 0  # if it were in float16, which every GPU runs at its best rate


def step_costs(recording: Recording) -> list[Cost]:
    """Of the timed rows, which add up to the step's convolution time; or else of all, untimed."""
    rows = recording.all_rows()
    timed = [row for row in rows if row.total_us]
    if not timed:
        return [Cost(row) for row in rows]
    total = sum(row.total_us or 0 for row in timed)
    step = recording.step
    scale = step.convolution_us / total if step else 1 / max(recording.steps, 1)

    costs, where = [], recording.environment
    for row in timed:
        calls, least, half_us = row.calls * scale, None, 0.0
        if isinstance(row, Convolution) and (each := floor_in(where, row.problem)):
            half = floor_in(where, row.problem.replace(dtype="float16")) or each
            least, half_us = replace(each, time_us=calls * each.time_us), calls * half.time_us
        kinds = {kind: calls * us for kind, us in time_by_kind(row.kernels).items()}
        costs.append(Cost(row, calls * (row.device_us or 0), kinds, least, half_us))
    return costs
