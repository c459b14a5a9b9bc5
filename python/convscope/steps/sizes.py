"""The sizes that a job's steps come in: how often each does, and whether new ones still arrive."""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from convscope.rows.startup import arrival_share
from convscope.steps.clock import Lap, Role, period_of

Key = tuple[int, int | None]  # a lap's place within a step, and its kind


class Sizes:
    """Of the laps so far, where `period` of them make a step."""

    def __init__(self, laps: Sequence[Lap], period: int | None) -> None:
        self.laps, self.period = laps, period or 1
        keys = [self.key(place) for place, lap in enumerate(laps) if lap.is_whole]
        self.counts = Counter(keys)
        # What ran only at the outset, such as a dry run, is no part of the job's usual step.
        lasting = set(keys[len(keys) // 4 :])
        self.weights = {key: count for key, count in self.counts.items() if key in lasting}

    def key(self, place: int) -> Key:
        return place % self.period, self.laps[place].kind

    @property
    def vary(self) -> bool:
        return len(self.weights) > self.period

    @property
    def repeats(self) -> int:
        """How many steps had a size that was known."""
        return sum(not lap.is_new for lap in self.laps) // self.period

    @property
    def unmet_share(self) -> float:
        """The chance that the next size is new, which is about the share that came just once."""
        return sum(count == 1 for count in self.counts.values()) / max(self.counts.total(), 1)

    @property
    def arrival_share(self) -> float:
        """Of the latest steps, how many had a new size. 0 unless such sizes keep coming."""
        own = [lap for lap in self.laps if lap.role != Role.CHANGED and lap.is_whole]
        firsts = (1 + place // self.period for place, lap in enumerate(own) if lap.is_new)
        return arrival_share(firsts, len(own) // self.period) if self.vary else 0.0

    @property
    def mix_error(self) -> float:
        """How far the mean step may be off, as a share, for having seen so few draws."""
        times = [lap.host_seconds for lap in self.laps if not lap.is_new]
        if len(times) < 2:
            return math.inf
        if cycle := period_of([lap.kind for lap in self.laps]):
            return 0.0 if len(self.laps) % cycle == 0 and len(times) >= 2 * cycle else math.inf
        mean = statistics.fmean(times)
        return math.dist(times, [mean] * len(times)) / mean / len(times)

    def share_of(self, keys: set[Key]) -> float:
        return sum(self.weights.get(key, 0) for key in keys) / max(sum(self.weights.values()), 1)

    def mean_step(self, values: Mapping[Key, float]) -> float | None:
        """From a figure for each size, weighted as they come. None if part of a step has none."""
        parts: dict[int, list[Key]] = defaultdict(list)
        for key in values:
            parts[key[0]].append(key)
        if len(parts) < self.period:
            return None
        total = 0.0
        for keys in parts.values():
            weights = {key: self.weights[key] for key in keys if key in self.weights}
            weights = weights or dict.fromkeys(keys, 1)
            total += sum(values[key] * n for key, n in weights.items()) / sum(weights.values())
        return total
