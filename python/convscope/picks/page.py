"""Picks as a page: what each gained, and what is left over its floor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from convscope.results.recording_table import SHAPE_KEY
from convscope.results.roofline import FLOOR_KEY
from convscope.values.environment import Environment
from convscope.values.floor import Floor, floor_in
from convscope.values.page import LARGEST_SHARES, Cell, Page
from convscope.values.problem import SHORT, Problem, describe_setting, describe_shape
from convscope.values.units import plural, show_duration, show_ratio, show_us

TIME_KEY = (
    "Times are measured, for one call. The heuristic is PyTorch's pick with benchmark=False. "
    "Picks do not say how often a problem runs; `convscope explain --picks` times the step."
)


class PickRow(NamedTuple):
    """Named as in a Pick."""

    where: Environment
    layer: str | None
    problem: Problem
    algorithm: str
    time_us: float | None
    heuristic_us: float | None

    @property
    def floor(self) -> Floor | None:
        return floor_in(self.where, self.problem)

    @property
    def gain(self) -> float | None:
        return self.heuristic_us / self.time_us if self.heuristic_us and self.time_us else None


def _us(time_us: float | None) -> Cell:
    return [show_us(time_us), time_us]


def _cells(row: PickRow, *, with_gpu: bool) -> dict[str, Cell]:
    time_us, least = row.time_us or None, row.floor
    floor_us = least.time_us if least else None
    ratio = time_us / floor_us if time_us and floor_us else None
    return {
        "layer": "(model)" if row.layer == "" else row.layer or row.problem.name or "-",
        "shape": describe_shape(row.problem),
        "pass": row.problem.pass_,
        "heuristic us": _us(row.heuristic_us),
        "us": _us(time_us),
        "gain": [show_ratio(row.gain, 1), row.gain],
        "floor us": _us(floor_us),
        "left us": _us(max(time_us - floor_us, 0) if time_us and floor_us else None),
        "vs floor": [show_ratio(ratio, 1), ratio],
        "bound": least.bound if least else "-",
        "setting": describe_setting(row.problem),
        "algorithm": row.algorithm,
        "tuned on": str(row.where) if with_gpu else "-",
    }


def _parts(row: PickRow) -> dict[str, float]:
    """They add up to the longer of the pick's time and the heuristic's."""
    time_us, least = row.time_us or 0, row.floor
    parts = {"pick": time_us}
    if least:
        parts = {"floor": min(least.time_us, time_us), "left": max(time_us - least.time_us, 0)}
    return parts | {"saved": max((row.heuristic_us or 0) - time_us, 0)}


def _bars(rows: Sequence[PickRow]) -> list[list[Any]]:
    timed = [(sum(_parts(row).values()), row) for row in rows if row.time_us]
    longest = sorted(timed, key=lambda pair: -pair[0])[:LARGEST_SHARES]
    return [
        [
            f"{row.layer or row.problem.name} {describe_shape(row.problem)} "
            f"{SHORT[row.problem.pass_]}".strip(),
            whole / longest[0][0],
            show_duration(row.time_us or 0) + (f", {row.gain:.2f}x" if row.gain else ""),
            [[kind, us / whole, show_duration(us)] for kind, us in _parts(row).items() if us],
        ]
        for whole, row in longest
    ]


def _summary(where: Environment, rows: Sequence[PickRow]) -> str:
    text = f"{plural(len(rows), 'pick')} for {where}."
    if not (timed := [row for row in rows if row.gain]):
        return f"{text} None was timed against the heuristic."
    time_us = sum(row.time_us or 0 for row in timed)
    heuristic_us = sum(row.heuristic_us or 0 for row in timed)
    which = "each" if len(timed) == len(rows) else f"each of the {len(timed):,} that were timed"
    text += (
        f" One call of {which} takes {show_duration(time_us)} in all, against "
        f"{show_duration(heuristic_us)} with the heuristic: {show_ratio(heuristic_us, time_us)}."
    )
    if not timed[0].floor:
        return f"{text} This GPU's ceilings are not known by its name, so there are no floors."
    left_us = sum(_parts(row)["left"] for row in timed)
    return f"{text} {show_duration(left_us)} is left over their computed floors."


def picks_page(rows: Sequence[PickRow], notes: list[str]) -> Page:
    sections: dict[Environment, list[PickRow]] = {}
    for row in rows:
        sections.setdefault(row.where, []).append(row)
    shares = _bars(rows)
    return Page(
        "Picks",
        " ".join(_summary(*section) for section in sections.items()) or "No picks.",
        [_cells(row, with_gpu=len(sections) > 1) for row in rows],
        [SHAPE_KEY, *[TIME_KEY] * bool(shares), FLOOR_KEY, *notes],
        shares_title="The longest calls: what each pick saved, and what is left over its floor",
        shares=shares,
        sorted_by="us",
    )
