"""A recording's problems, as measured under each change."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from convscope.rows.row import Convolution
from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem, flops
from convscope.values.words import Chosen

# A smaller share of convolution time is within what separate timings can tell apart.
WORTHWHILE = 0.01


class RecordedProblem(Protocol):
    """What is read of a Job."""

    problem: Problem
    calls: int
    rows: list[Convolution]


@dataclass
class Measured:
    """Times are for one call, in microseconds."""

    job: RecordedProblem
    current: float
    heuristic: float
    benchmark: float
    tuning_us: float
    best_engine: float
    best_route: float | None = None  # only where a route beats every engine
    route: AlgorithmId | None = None
    copies: dict[str, float] = field(default_factory=dict)  # into the layout, by tensor
    variants: dict[str, float] = field(default_factory=dict)  # by topic, with the heuristic's pick

    def variant_saving(self, topic: str) -> float:
        return self.heuristic - self.variants.get(topic, self.heuristic)


@dataclass
class Measurements:
    """Those `measured` stand for all the `jobs` of a recording of this many `steps`."""

    jobs: Sequence[RecordedProblem]
    measured: list[Measured]
    steps: int

    def per_step(self, each: Callable[[Measured], float]) -> float:
        """Scaled up by work, if only some problems were measured."""
        done = sum(m.job.calls * flops(m.job.problem) for m in self.measured)
        scale = sum(job.calls * flops(job.problem) for job in self.jobs) / done
        return scale * sum(m.job.calls * each(m) for m in self.measured) / self.steps

    @property
    def step_us(self) -> float:
        return self.per_step(lambda m: m.current + sum(m.copies.values()))

    @property
    def rows(self) -> list[Convolution]:
        return [row for job in self.jobs for row in job.rows]

    def matters(self, saving_us: float) -> bool:
        return saving_us > WORTHWHILE * self.step_us


def was_autotuned(row: Convolution) -> bool:
    """A pick cached before the recording began, with the flag on throughout, is taken to be."""
    return bool(row.trials) or (row.chosen == Chosen.CACHED and row.benchmark_calls == row.calls)
