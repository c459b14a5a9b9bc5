"""A step's wall time once the job has settled, and what its start-up took."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from convscope.rows.device_time import DIGITS
from convscope.rows.startup import Startup
from convscope.steps.clock import Role
from convscope.steps.sizes import SizeKey, Sizes
from convscope.values.units import show_duration

# Later steps are believed over early ones beyond these ratios. The profiler leaves them slower.
FASTER, SLOWER = 0.8, 1.33
FEWEST_IN_A_MEDIAN = 3


def _later_half(items: Sequence[int]) -> Sequence[int]:
    return items[-max(len(items) // 2, FEWEST_IN_A_MEDIAN) :]


def error_of_mean(times: Sequence[float]) -> float:
    """The standard error, as a share of the mean."""
    if len(times) < 2 or not (mean := statistics.fmean(times)):
        return math.inf
    return math.dist(times, [mean] * len(times)) / mean / len(times)


class WallTime:
    """Making one waits for the GPU. A job that `prefetches` runs fast until its store is empty.

    `waited_from` is the place of the first step for which the trace waited, or 0 if it did not.
    """

    def __init__(self, sizes: Sizes, *, waited_from: int = 0, prefetches: bool = False) -> None:
        self._sizes, self._steps, self._prefetches = sizes, sizes.steps, prefetches
        self._waited_from = waited_from
        self.by_size = self._typical(Role.LATE) | self._typical(Role.EARLY)
        self.drift = 1.0 if waited_from else self._drift()

    def _warm(self, role: Role) -> list[int]:
        steps = enumerate(self._steps)
        return [place for place, s in steps if s.role == role and s.is_whole and not s.is_new]

    def _typical(self, role: Role) -> dict[SizeKey, float]:
        places: dict[SizeKey, list[int]] = defaultdict(list)
        for place in self._warm(role):
            places[self._sizes.key(place)].append(place)
        return {key: self._middle(some) for key, some in places.items()}

    def _middle(self, places: Sequence[int]) -> float:
        chosen = _later_half(places)
        if self._waited_from and self._prefetches:  # by then in bursts, which a median would miss
            return statistics.fmean(self._steps[place].wall_us for place in chosen)
        waited = [place for place in places if 0 < self._waited_from <= place]
        return statistics.median(self._steps[p].wall_us for p in max(chosen, waited, key=len))

    def _drift(self) -> float:
        """How much longer the latest steps took than the early ones; 1 unless that is plain."""
        late = self._warm(Role.LATE)
        pairs = [
            (self._steps[place].wall_us, usual)
            for place in _later_half(late or self._warm(Role.TRACED))
            if (usual := self.by_size.get(self._sizes.key(place)))
        ]
        if len(pairs) < FEWEST_IN_A_MEDIAN:
            return 1.0
        # Workers deliver in bursts, which a median would miss.
        mean = sum(took for took, _ in pairs) / sum(usual for _, usual in pairs)
        if late and self._prefetches and mean > SLOWER:
            return mean
        median = statistics.median(took / usual for took, usual in pairs)
        return median if max(mean, median) < FASTER else 1.0

    def _steady_us(self) -> float | None:
        steady = self._sizes.mean_step(self.by_size)
        return steady and round(steady * self.drift, DIGITS)

    def step_us(self) -> float | None:
        """New sizes count if they keep coming. None if no step ran undisturbed."""
        if not self._sizes.arrival_share:
            return self._steady_us()
        plain = [
            place
            for place, step in enumerate(self._steps)
            if place and step.is_whole and step.role in (Role.EARLY, Role.LATE)
        ]
        walls = [self._steps[place].wall_us for place in _later_half(plain)]
        return self._sizes.period * statistics.fmean(walls) if walls else None

    def startup(self) -> Startup | None:
        """Only for a job whose sizes vary."""
        sizes = self._sizes
        firsts = [
            step.wall_us
            for step in self._steps
            if step.is_new and step.is_whole and step.role != Role.CHANGED
        ]
        if not sizes.vary or len(firsts) <= sizes.period:
            return None
        return Startup(
            steps=len(firsts) // sizes.period,
            wall_us=round(sizes.period * statistics.median_low(firsts), DIGITS),
            total_us=round(sum(firsts), DIGITS),
            steady_us=self._steady_us(),
            new_share=round(sizes.arrival_share, DIGITS),
        )

    def remarks(self) -> list[str]:
        early = self._sizes.mean_step(self.by_size)
        if self.drift == 1 or not early or self._sizes.arrival_share:
            return []
        why = ", while the loader had batches in store" if self.drift > 1 else ""
        return [f"Early steps took {show_duration(early)}{why}. The later steps' time is given."]
