"""Hands picks to csrc/picks, which alone knows what they mean for a call, and asks it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

from convscope.errors import as_input_error
from convscope.native import extension
from convscope.native.text import text_for_cpp
from convscope.native.toolchain import toolchain
from convscope.picks.file import Pick, Section
from convscope.results.problem_files import Job
from convscope.values import schema
from convscope.values.ids import Selector
from convscope.values.problem import Problem, flops
from convscope.values.units import show_duration
from convscope.values.words import FUSED

if TYPE_CHECKING:
    from convscope.native import _C


def _row(pick: Pick) -> dict[str, object]:
    """As a file has it. One made in Python may spell its selectors in any way."""
    return vars(pick) | {
        "problem": pick.problem.to_dict(),
        "algorithm": Selector.parse(pick.algorithm),
        "stand_in": pick.stand_in and Selector.parse(pick.stand_in),
    }


def pick_table(sections: Iterable[Section]) -> _C.PickTable:
    """Of those for this cuDNN. The GPU is matched at a call, since asking now would start CUDA."""
    saved = [vars(section) | {"picks": list(map(_row, section.picks))} for section in sections]
    text = json.dumps({"format": schema.FORMAT, "kind": "picks", "environments": saved})
    with as_input_error("These picks cannot be applied", ValueError):
        return extension.module.PickTable(text, toolchain().cudnn_version)


class Lookup:
    """What a job would find among one device's picks. Each answer is one of them, or None."""

    def __init__(self, picks: Iterable[Pick]) -> None:
        self._picks = list(picks)
        self._table = pick_table([Section("", toolchain().cudnn_version, self._picks)])

    def nearest(self, problem: Problem) -> Pick | None:
        """The nearest timed one within reach that serves every layer, whatever its lead."""
        place = self._table.nearest("", extension.native_problem(problem))
        return None if place is None else self._picks[place]

    def settled(self, problem: Problem, layer: str | None = None) -> Pick | None:
        """The one whose algorithm would run under `nearby`."""
        name = layer and text_for_cpp(layer)
        place = self._table.settled("", extension.native_problem(problem), name)
        return None if place is None else self._picks[place]


def scaled_us(time_us: float, timed: Problem, problem: Problem) -> float:
    """From the timed size to this one, in proportion to the arithmetic."""
    return time_us * flops(problem) / max(flops(timed), 1)


def saving_in_a_step(jobs: Iterable[Job], steps: int, lookup: Lookup) -> str:
    """From each call's time under its pick and under the heuristic's."""
    saved_us = 0.0
    for job in jobs:
        rows = [row for row in job.rows if row.calls]
        all_calls = sum(row.calls for row in rows) or 1
        # Neither time is that of a fused call.
        parts = [(row.layer, row.calls) for row in rows if row.backend != FUSED]
        for layer, calls in parts if rows else [(None, 1)]:
            pick = lookup.settled(job.problem, layer)
            if pick and pick.time_us and pick.heuristic_us:
                gain = scaled_us(pick.heuristic_us - pick.time_us, pick.problem, job.problem)
                saved_us += gain * job.calls * calls / all_calls
    return show_duration(max(saved_us, 0) / steps)


def predicted_saving(jobs: Iterable[Job], steps: int, picks: Iterable[Pick]) -> str:
    saving = saving_in_a_step(jobs, steps, Lookup(picks))
    return f"The picks are predicted to save {saving} a step against benchmark=False."
