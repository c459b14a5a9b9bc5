"""What each row of a recording costs in one step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from convscope.rows.kernels import time_by_kind
from convscope.rows.replaced import Replaced
from convscope.rows.row import Convolution, Step, Unshaped
from convscope.values.environment import Environment
from convscope.values.floor import Floor, floor_in
from convscope.values.words import Basis, KernelKind


class Recorded(Protocol):
    """What explaining reads of a Recording, whose page in turn shows the explanation."""

    environment: Environment
    basis: Basis
    steps: int
    notes: list[str]
    step: Step | None
    replaced: list[Replaced]

    def __iter__(self) -> Iterator[Convolution]: ...

    def all_rows(self) -> list[Convolution | Unshaped]: ...


@dataclass(frozen=True)
class Cost:
    """Times are those of all the row's calls in a step."""

    row: Convolution | Unshaped
    time_us: float | None = None
    kinds: dict[KernelKind, float] = field(default_factory=dict)
    floor: Floor | None = None
    half_floor_us: float = 0  # if it were in float16, which every GPU runs at its best rate


def to_one_step(recording: Recorded) -> float:
    """What a row's total time is multiplied by, so that the rows add up to the step's."""
    step, total = recording.step, sum(row.total_us or 0 for row in recording.all_rows())
    return step.convolution_us / total if step and total else 1 / max(recording.steps, 1)


def step_shares(recording: Recorded, rows: Iterable[Convolution | Unshaped]) -> list[float | None]:
    """Each row's part of the step's wall time, where both were timed."""
    wall_us, scale = recording.step and recording.step.wall_us, to_one_step(recording)
    totals = (row.total_us for row in rows)
    return [us * scale / wall_us if wall_us and us is not None else None for us in totals]


def step_costs(recording: Recorded) -> list[Cost]:
    """Of the timed rows, which add up to the step's convolution time; or else of all, untimed."""
    rows = recording.all_rows()
    timed = [row for row in rows if row.total_us]
    if not timed:
        return [Cost(row) for row in rows]
    costs, where, scale = [], recording.environment, to_one_step(recording)
    for row in timed:
        calls, least, half_us = row.calls * scale, None, 0.0
        if isinstance(row, Convolution) and (each := floor_in(where, row.problem)):
            half = floor_in(where, row.problem.replace(dtype="float16")) or each
            least, half_us = replace(each, time_us=calls * each.time_us), calls * half.time_us
        kinds = {kind: calls * us for kind, us in time_by_kind(row.kernels).items()}
        costs.append(Cost(row, calls * (row.device_us or 0), kinds, least, half_us))
    return costs
