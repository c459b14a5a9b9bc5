"""What tuned picks say about the sizes that were not tuned."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from convscope.picks.file import Pick
from convscope.picks.provenance import Provenance
from convscope.results.problem_files import Job
from convscope.values.families import REACH, by_family, distance, family_of
from convscope.values.ids import NATIVE, Selector
from convscope.values.problem import Problem, flops
from convscope.values.units import show_duration

# At other sizes, picks that led by this much lost to the heuristic in 1 case of 128. Those that led
# by less lost in 12 of 90.
CLEAR_LEAD = 1.3


class Lender(NamedTuple):
    pick: Pick
    lends: bool


def _lends(pick: Pick, neighbours: list[Pick]) -> bool:
    """A slim lead counts once it has held at the next size too."""
    provenance = Provenance.parse(pick.source)
    is_capped = provenance is not None and provenance.max_workspace is not None
    if is_capped and not Selector.parse(pick.algorithm).pattern.is_cudnn:
        return False  # a job cannot tell beforehand what a route's temporary tensors will take
    if pick.algorithm == pick.heuristic == NATIVE:
        return False  # PyTorch goes there unasked
    if pick.time_us and (pick.heuristic_us or 0) >= CLEAR_LEAD * pick.time_us:
        return True
    return any(other.algorithm == pick.algorithm for other in neighbours)


class Lenders:
    """The picks that were timed, for one device. csrc/picks/nearest.cpp looks them up in a job."""

    def __init__(self, picks: Iterable[Pick]) -> None:
        timed = [pick for pick in picks if (pick.time_us or pick.sizes) and not pick.batches]
        timed.sort(key=lambda pick: math.prod(pick.problem.input))
        self._families = {
            key: [
                Lender(pick, _lends(pick, family[max(i - 1, 0) : i] + family[i + 1 : i + 2]))
                for i, pick in enumerate(family)
            ]
            for key, family in by_family(timed, lambda pick: pick.problem).items()
        }

    def all(self) -> list[Lender]:
        return [lender for family in self._families.values() for lender in family]

    def nearest(self, problem: Problem) -> Lender | None:
        """Within reach. It may be this very problem's pick."""

        def gap(lender: Lender) -> float:
            return distance(lender.pick.problem.input, problem.input)

        found = min(self._families.get(family_of(problem), ()), key=gap, default=None)
        return found if found and gap(found) <= REACH else None


def scaled_us(time_us: float, timed: Problem, problem: Problem) -> float:
    """From the timed size to this one, in proportion to the arithmetic."""
    return time_us * flops(problem) / max(flops(timed), 1)


def predicted_saving(jobs: Iterable[Job], steps: int, picks: Iterable[Pick]) -> str:
    """In words, from each call's time under its pick and under the heuristic's."""
    lenders, saved_us = Lenders(picks), 0.0
    for job in jobs:
        pick, lends = lenders.nearest(job.problem) or (None, False)
        if pick and pick.time_us and (lends or pick.problem.input == job.problem.input):
            gain = (pick.heuristic_us or pick.time_us) - pick.time_us
            saved_us += job.calls * scaled_us(gain, pick.problem, job.problem)
    saving = show_duration(max(saved_us, 0) / steps)
    return f"The picks are predicted to save {saving} a step against benchmark=False."
