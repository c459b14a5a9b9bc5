"""Time and pick as a problem's fields vary."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from convscope.results import saving
from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem
from convscope.values.table import Result, Table
from convscope.values.units import show_us

BAR_WIDTH = 20


@dataclass
class Point:
    """One combination of a sweep's `values`, which are text, by field.

    problem: None if these values make no convolution.
    algorithm: PyTorch's pick, observed.
    time_us, spread_us: its median device time, and the interquartile range.
    switch: the pick differs from the point before, along the last field.
    jump: the time changed far more, or the other way, than the work did.
    detail: why something is missing or wrong.
    """

    values: dict[str, str]
    problem: Problem | None = None
    algorithm: AlgorithmId | None = None
    time_us: float | None = None
    spread_us: float | None = None
    switch: bool = False
    jump: bool = False
    detail: str | None = None

    def marks(self) -> str:
        return " ".join(word for word, on in (("switch", self.switch), ("JUMP", self.jump)) if on)


@dataclass(repr=False)
class Sweep(Result):
    """The `points` around a base `problem` as its `fields` vary, the last one fastest.

    environment: where they were measured.
    benchmark: whether PyTorch's autotuner made the picks.
    """

    environment: Environment
    problem: Problem
    fields: list[str]
    benchmark: bool = False
    points: list[Point] = field(default_factory=list)

    def save(self, path: files.PathLike) -> None:
        """As a page for .html, as CSV for .csv, and otherwise as JSON, which `load` opens."""
        saving.save(self, path, "sweep")

    def to_dict(self) -> dict[str, Any]:
        return schema.to_document("sweep", self)

    def title(self) -> str:
        return (
            f"{self.problem}, varying {' and '.join(self.fields)}. Picks observed with "
            f"benchmark={self.benchmark} and times measured on {self.environment}."
        )

    def _flat_rows(self) -> list[dict[str, Any]]:
        rows = []
        for data in schema.to_data(self.points):
            varied = {f"vary_{name}": value for name, value in data.pop("values").items()}
            rows.append(varied | (data.pop("problem") or {}) | data)
        return rows

    def _tables(self) -> list[Table]:
        slowest = max((point.time_us or 0 for point in self.points), default=0) or 1
        rows = [
            [
                *(point.values.get(name, "") for name in self.fields),
                point.algorithm or "-",
                show_us(point.time_us),
                "#" * max(1, round(BAR_WIDTH * point.time_us / slowest)) if point.time_us else "",
                point.marks(),
            ]
            for point in self.points
        ]
        notes = [f"{' '.join(p.values.values())}: {p.detail}" for p in self.points if p.detail]
        notes.append("switch: another pick than the row above. JUMP: time out of step with work.")
        return [Table(self.title(), [*self.fields, "pick", "us", "time", ""], rows, notes)]
