"""A change, judged by timing the job's own step with and without it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from convscope.results.coverage import Coverage
from convscope.values.units import show_duration
from convscope.values.words import Word

Pair = tuple[float, float]  # a step's microseconds without the change, and with it

# A smaller difference can come from where memory happens to lie, and need not hold in another run.
LEAST_GAIN = 0.01
FEWEST_PAIRS = 3  # for any verdict
USUAL_PAIRS = 6  # before the spread is trusted enough to stop on
MOST_PAIRS = 60
MOST_PAIRS_IF_PATIENT = 2000  # each pair costs the job a look at all those before it
# A clear result is refined until its uncertainty is this part of it.
ENOUGH_PRECISION = 0.25
# Student's t for 99% on both sides, by degrees of freedom. The next smaller entry serves between.
_T_99 = {2: 9.92, 3: 5.84, 4: 4.60, 5: 4.03, 6: 3.71, 8: 3.36, 10: 3.17, 15: 2.95, 30: 2.75}


class StepVerdict(Word):
    """What a change did to the step."""

    FASTER = "faster"
    SLOWER = "slower"
    TOO_CLOSE = "too close to call"


@dataclass(frozen=True)
class Turns:
    """How far a test has come, as the job reports it. `obstacle` says why it cannot be made.

    `took_effect` is None before the change's first turn, and then says whether any call felt it.
    A job that `replays` CUDA graphs cannot take turns. A run of it gives one side's `step_us`.
    One that `ended_waiting` has no trace, which a run that does not wait for wall time would get.
    """

    pairs: tuple[Pair, ...] = ()
    change_is_on: bool = False
    wants_more: bool = False  # of the job's steps
    obstacle: str | None = None
    took_effect: bool | None = None
    coverage: Coverage | None = None
    replays: bool = False
    step_us: float | None = None
    ended_waiting: bool = False


@dataclass(frozen=True)
class StepTest:
    """What a change was measured to do to the step.

    change: the options that made it.
    verdict: faster, slower, or too close to call.
    without_us, with_us: a step's wall time.
    speedup: the first over the second. `low` and `high` bound it with 99% confidence.
    pairs: how many turns each side had.
    """

    change: str
    verdict: StepVerdict
    without_us: float
    with_us: float
    speedup: float
    low: float
    high: float
    pairs: int

    def __str__(self) -> str:
        return (
            f"Measured on the step, {self.change} is {self.verdict}: "
            f"{show_duration(self.with_us)} with it and {show_duration(self.without_us)} without, "
            f"a speed of {self.speedup:.3f}x ({self.low:.3f}x to {self.high:.3f}x at 99% "
            f"confidence, from {self.pairs} turns each)."
        )


def _estimate(pairs: Sequence[Pair]) -> tuple[float, float]:
    """The mean logarithm of the speedup, and its uncertainty."""
    logs = [math.log(without / with_) for without, with_ in pairs]
    t = _T_99[max(freedom for freedom in _T_99 if freedom < len(logs))]
    return statistics.fmean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))


def is_settled(pairs: Sequence[Pair], *, out_of_time: bool, patient: bool = False) -> bool:
    """Looking after each pair gives noise many chances, so to stop early takes a wide margin.

    A `patient` test also goes on until it knows on which side of LEAST_GAIN the difference lies.
    """
    if len(pairs) < USUAL_PAIRS:
        return out_of_time and len(pairs) > FEWEST_PAIRS
    mean, margin = _estimate(pairs)
    precise = margin < max(ENOUGH_PRECISION * abs(mean), LEAST_GAIN / 2)
    if patient:
        precise &= abs(abs(mean) - math.log1p(LEAST_GAIN)) > margin
    most = MOST_PAIRS_IF_PATIENT if patient else MOST_PAIRS
    return precise or out_of_time or len(pairs) >= most


def judge(change: str, pairs: Sequence[Pair]) -> StepTest | None:
    """None if there are too few pairs to tell."""
    if len(pairs) < FEWEST_PAIRS:
        return None
    mean, margin = _estimate(pairs)
    if abs(mean) - margin < math.log1p(LEAST_GAIN):
        verdict = StepVerdict.TOO_CLOSE
    else:
        verdict = StepVerdict.FASTER if mean > 0 else StepVerdict.SLOWER
    without_us, with_us = map(statistics.geometric_mean, zip(*pairs, strict=True))
    return StepTest(
        change=change,
        verdict=verdict,
        without_us=without_us,
        with_us=with_us,
        speedup=math.exp(mean),
        low=math.exp(mean - margin),
        high=math.exp(mean + margin),
        pairs=len(pairs),
    )
