"""What a job pays for each size that it meets for the first time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from convscope.values.units import plural, show_duration

# One or two late arrivals are a last, short batch or a rare size. More are a pattern.
FEWEST_ARRIVALS, LEAST_ARRIVAL_SHARE = 3, 0.1


def arrival_share(first_steps: Iterable[int], steps: int) -> float:
    """Of the last third of the steps, the part that met a new size; 0 unless they keep coming.

    `first_steps` are those that met one, counted from 1. The first step always does.
    """
    late = min(max(steps // 3, FEWEST_ARRIVALS), steps - 1)
    new = len({step for step in first_steps if steps - late < step <= steps})
    return new / late if new >= max(FEWEST_ARRIVALS, LEAST_ARRIVAL_SHARE * late) else 0.0


@dataclass(frozen=True)
class Startup:
    """The steps in which a job of changing sizes met a new one, as measured.

    steps: how many there were.
    wall_us, total_us: the median wall time of one, and that of them all.
    steady_us: the mean step at sizes that have been met, or None if none came twice.
    new_share: how many of the latest steps had a new size; 0 unless they keep coming.
    """

    steps: int
    wall_us: float
    total_us: float
    steady_us: float | None
    new_share: float

    def __str__(self) -> str:
        each = show_duration(self.wall_us)
        if not self.new_share:
            return (
                f"Start-up is apart from that: {plural(self.steps, 'step')} met a new size, and "
                f"took about {each} each and {show_duration(self.total_us)} in all."
            )
        steady = self.steady_us and f"one at a known size takes {show_duration(self.steady_us)}"
        return (
            f"New sizes keep coming, in {self.new_share:.0%} of the latest steps, and count in "
            f"that. Such a step takes about {each}; {steady or 'no size came twice'}."
        )
