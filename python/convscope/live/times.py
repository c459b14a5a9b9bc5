"""What timing a job has found, and how that follows from its laps."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from convscope.values.device_time import DIGITS, RowTime, row_times, step_of, typical_step
from convscope.values.recording import Convolution, Step

if TYPE_CHECKING:
    from convscope.live.step_clock import Lap
    from convscope.live.trace_events import TracedLap

# Wall and busy time come from different steps, which differ by this much with no cause to name.
STEP_NOISE = 0.05


@dataclass(frozen=True)
class Times:
    rows: Mapping[int, RowTime] = field(default_factory=dict)  # by the row's place
    step: Step | None = None
    notes: tuple[str, ...] = ()

    @staticmethod
    def none(why: str) -> Times:
        return Times(notes=(f"Nothing was timed: {why}.",))

    def added_to(self, row: Convolution, place: int) -> Convolution:
        return row.with_time(self.rows[place]) if place in self.rows else row


def _row_times(traced: Sequence[TracedLap], *, first_is_cold: bool) -> dict[int, RowTime]:
    """A cold lap, which may check results or fill caches, serves for rows that ran in no other."""
    groups = [traced[:1], traced[1:]] if first_is_cold else [traced]
    return {
        place: time
        for group in groups
        for place, time in row_times(call for lap in group for call in lap.calls).items()
        if time.kernels
    }


def _cycles(places: Sequence[int], period: int) -> list[Sequence[int]]:
    """Any `period` laps in a row hold one whole step, wherever in it they begin."""
    runs = [places[i : i + period] for i in range(len(places) - period + 1)]
    return [run for run in runs if run[-1] - run[0] == period - 1]


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """`traced` and `untraced` go by place in `laps`. The untraced ones are whole and warm."""

    laps: Sequence[Lap]
    traced: Mapping[int, TracedLap]
    untraced: Sequence[int]
    period: int | None
    gpu: int

    def _wall_us(self, cycle: Sequence[int]) -> float:
        return sum(self.laps[place].wall_us for place in cycle)

    def _traced_step(self, cycle: Sequence[int]) -> Step:
        laps = [self.traced[place] for place in cycle]
        own = (k for lap in laps for call in lap.calls if call.rows for k in call.launches)
        return step_of(
            self._wall_us(cycle),
            (k for lap in laps for k in lap.launches if k.device == self.gpu),
            (k for k in own if k.device == self.gpu),
        )

    def _best_cycles(self) -> list[Sequence[int]]:
        """Warm ones if there are any, and among those the whole ones."""
        cycles = _cycles(list(self.traced), self.period or 1)
        warm = [cycle for cycle in cycles if cycle[0]] or cycles
        return [cycle for cycle in warm if self.laps[cycle[-1]].is_whole] or warm

    def _step(self) -> tuple[Step | None, list[str]]:
        cycles = self._best_cycles()
        step = typical_step(map(self._traced_step, cycles))
        if step is None:
            return None, ["The traced calls do not cover a whole step."]
        notes = []
        if walls := list(map(self._wall_us, _cycles(self.untraced, self.period or 1))):
            step = replace(step, wall_us=round(statistics.median_low(walls), DIGITS))
        else:
            notes.append("With so few steps, wall time was taken under the profiler, and is high.")
        if not self.laps[cycles[0][-1]].is_whole:
            notes.append("The timed step runs from its first convolution to the recording's end.")
        if step.busy_us > (1 + STEP_NOISE) * step.wall_us:
            notes.append("The traced step was busy for longer than others took. Its time is given.")
        return replace(step, wall_us=max(step.wall_us, step.busy_us)), notes

    def _remarks(self) -> Iterator[str]:
        warm = [lap for lap in self.laps[1:] if lap.is_whole]
        if self.period and self.period > 1:
            yield (
                f"The job repeats itself after every {self.period} counted steps, as when its "
                "first layer runs several times. The typical step is one such cycle."
            )
        elif len({lap.sizes for lap in warm}) > 1:
            yield "The steps differ in their layers or sizes, so the typical one is a rough guide."

    def times(self) -> Times:
        rows = _row_times(list(self.traced.values()), first_is_cold=0 in self.traced)
        step, notes = self._step()
        return Times(rows, step, (*notes, *self._remarks()))
