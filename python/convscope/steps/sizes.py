"""The sizes that a job's steps come in: how often each does, and whether new ones still arrive."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from convscope.rows.startup import arrival_share
from convscope.steps.clock import Role, TimedStep

SizeKey = tuple[int, int | None]  # a step's place within a cycle, and its kind


class Sizes:
    """Of the steps so far, where `period` of them make a cycle."""

    def __init__(self, steps: Sequence[TimedStep], period: int | None) -> None:
        self.steps, self.period = steps, period or 1
        keys = [self.key(place) for place, step in enumerate(steps) if step.is_whole]
        self.counts = Counter(keys)
        # What ran only at the outset, such as a dry run, is no part of the job's usual step.
        lasting = set(keys[len(keys) // 4 :])
        self.weights = {key: count for key, count in self.counts.items() if key in lasting}

    def key(self, place: int) -> SizeKey:
        return place % self.period, self.steps[place].kind

    @property
    def vary(self) -> bool:
        return len(self.weights) > self.period

    @property
    def repeats(self) -> int:
        """How many steps had a size that was known."""
        return sum(not step.is_new for step in self.steps) // self.period

    @property
    def unmet_share(self) -> float:
        """The chance that the next size is new, which is about the share that came just once."""
        return sum(count == 1 for count in self.counts.values()) / max(self.counts.total(), 1)

    @property
    def arrival_share(self) -> float:
        """Of the latest steps, how many had a new size. 0 unless such sizes keep coming."""
        own = [step for step in self.steps if step.role != Role.CHANGED and step.is_whole]
        firsts = (1 + place // self.period for place, step in enumerate(own) if step.is_new)
        return arrival_share(firsts, len(own) // self.period) if self.vary else 0.0

    def share_of(self, keys: set[SizeKey]) -> float:
        return sum(self.weights.get(key, 0) for key in keys) / max(sum(self.weights.values()), 1)

    def mean_step(self, values: Mapping[SizeKey, float]) -> float | None:
        """From a figure for each size, weighted as they come. None if part of a cycle has none."""
        parts: dict[int, list[SizeKey]] = defaultdict(list)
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
