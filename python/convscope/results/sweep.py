"""Time and pick as a problem's fields vary."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.flat import Columns, columns_of
from convscope.values.ids import AlgorithmId
from convscope.values.page import Cell, Page
from convscope.values.problem import Problem
from convscope.values.table import SavedResult, Table
from convscope.values.units import show_us

BAR_WIDTH = 20
PLOT_KEY = "A diamond marks a switch of pick, and a ring a jump in time out of step with the work."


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
class Sweep(SavedResult):
    """The `points` around a base `problem` as its `fields` vary, the last one fastest.

    environment: where they were measured.
    benchmark: whether PyTorch's autotuner made the picks.
    """

    _KIND = "sweep"
    environment: Environment
    problem: Problem
    fields: list[str]
    benchmark: bool = False
    points: list[Point] = field(default_factory=list)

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

    def _columns(self) -> Columns:
        varied: Columns = {}
        for name in self.fields:
            values = (point.values.get(name, "") for point in self.points)
            varied[f"vary_{name}"] = int if all(map(_is_count, values)) else str
        return varied | columns_of(Point, without=["values"])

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

    def _page(self) -> Page:
        axis, rows = self.fields[-1] if self.fields else "", []
        curves: dict[str, list[dict[str, Any]]] = {}
        for p in self.points:
            if p.time_us and p.time_us > 0:
                name = ", ".join(f"{field}={p.values.get(field)}" for field in self.fields[:-1])
                drawn = {"x": p.values.get(axis, ""), "us": p.time_us, "id": p.algorithm}
                curves.setdefault(name, []).append(drawn | {"switch": p.switch, "jump": p.jump})
            cells = {name: _sortable(p.values.get(name, "")) for name in self.fields}
            cells |= {"pick": p.algorithm or "-", "us": [show_us(p.time_us), p.time_us]}
            rows.append(cells | {"change": " ".join(filter(None, [p.marks(), p.detail]))})
        lines = [{"name": name, "points": points} for name, points in curves.items()]
        return Page("Sweep", self.title(), rows, [PLOT_KEY], curves=lines, axis=axis)


def _is_count(text: str) -> bool:
    return text.isdecimal() and len(text) < 16


def _sortable(text: str) -> Cell:
    return [text, int(text)] if _is_count(text) else text
