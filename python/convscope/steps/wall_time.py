"""A step's wall time once the job has settled, and what its start-up took."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence

from convscope.rows.device_time import DIGITS
from convscope.rows.startup import Startup
from convscope.steps.clock import Role
from convscope.steps.sizes import Key, Sizes
from convscope.values.units import show_duration

# Later steps are believed over early ones beyond these ratios. The profiler leaves them slower.
FASTER, SLOWER = 0.8, 1.33
HARMLESS = 1.05
FEWEST_SAMPLES = 3


def _later_half(items: Sequence[int]) -> Sequence[int]:
    return items[-max(len(items) // 2, FEWEST_SAMPLES) :]


class WallTime:
    """Making one waits for the GPU. A job that `prefetches` runs fast until its store is empty."""

    def __init__(self, sizes: Sizes, *, prefetches: bool = False) -> None:
        self._sizes, self._laps, self._prefetches = sizes, sizes.laps, prefetches
        self.by_size = self._medians(Role.LATE) | self._medians(Role.EARLY)
        self.drift = self._drift()
        if sizes.vary and self.drift == 1 and self._trace_was_harmless():
            self.by_size = self._medians(Role.EARLY, Role.LATE)  # early ones are few for each size

    def _warm(self, *roles: Role) -> list[int]:
        laps = enumerate(self._laps)
        return [
            place for place, lap in laps if lap.role in roles and lap.is_whole and not lap.is_new
        ]

    def _medians(self, *roles: Role) -> dict[Key, float]:
        places: dict[Key, list[int]] = defaultdict(list)
        for place in self._warm(*roles):
            places[self._sizes.key(place)].append(place)
        return {
            key: statistics.median(self._laps[place].wall_us for place in _later_half(some))
            for key, some in places.items()
        }

    def _trace_was_harmless(self) -> bool:
        late = self._medians(Role.LATE)
        return sum(late.values()) <= HARMLESS * sum(self.by_size[key] for key in late)

    def _drift(self) -> float:
        """How much longer the latest steps took than the early ones; 1 unless that is plain."""
        late = self._warm(Role.LATE)
        pairs = [
            (self._laps[place].wall_us, usual)
            for place in _later_half(late or self._warm(Role.TRACED))
            if (usual := self.by_size.get(self._sizes.key(place)))
        ]
        if len(pairs) < FEWEST_SAMPLES:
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
            for place, lap in enumerate(self._laps)
            if place and lap.is_whole and lap.role in (Role.EARLY, Role.LATE)
        ]
        walls = [self._laps[place].wall_us for place in _later_half(plain)]
        return self._sizes.period * statistics.fmean(walls) if walls else None

    def startup(self) -> Startup | None:
        """Only for a job whose sizes vary."""
        sizes = self._sizes
        firsts = [
            lap.wall_us
            for lap in self._laps
            if lap.is_new and lap.is_whole and lap.role != Role.CHANGED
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
