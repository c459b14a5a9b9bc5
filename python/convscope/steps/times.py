"""What timing a job has found, and how that follows from its laps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from convscope.rows.device_time import DIGITS, RowTime, row_times, step_of, typical_step
from convscope.rows.row import Convolution, Step
from convscope.values.units import show_duration

if TYPE_CHECKING:
    from convscope.steps.sizes import Key, Sizes
    from convscope.steps.wall_time import WallTime
    from convscope.traces.live import TracedLap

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


def _row_times(*groups: Iterable[TracedLap]) -> dict[int, RowTime]:
    """Each group of laps serves for the rows that ran in no later one."""
    return {
        place: time
        for group in groups
        for place, time in row_times(c for lap in group for c in lap.calls if c.launches).items()
        if time.kernels
    }


def wall_only(wall: WallTime) -> str:
    """To end a note with, where there is no trace of a step."""
    if not (step_us := wall.step_us()):
        return ""
    startup = wall.startup()
    return f"; a step took {show_duration(step_us)}" + (f". {startup}"[:-1] if startup else "")


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """`traced` goes by a lap's place. `cut` are laps in the middle of which the trace ended."""

    sizes: Sizes
    wall: WallTime
    traced: Mapping[int, TracedLap]
    cut: Sequence[TracedLap]
    gpu: int

    def _traced_lap(self, place: int) -> Step:
        lap = self.traced[place]
        own = (k for call in lap.calls if call.rows for k in call.launches)
        return step_of(
            self.sizes.laps[place].wall_us,
            (k for k in lap.launches if k.device == self.gpu),
            (k for k in own if k.device == self.gpu),
        )

    def _best_places(self) -> list[int]:
        """For each part of a step: warm laps if there are any, and among those the whole ones."""
        laps, period, new_is_usual = self.sizes.laps, self.sizes.period, self.sizes.arrival_share
        best = []
        for part in range(period):
            places = [place for place in self.traced if place % period == part]
            warm = [p for p in places if p and (new_is_usual or not laps[p].is_new)] or places
            best += [place for place in warm if laps[place].is_whole] or warm
        return best

    def _step(self) -> tuple[Step | None, list[str]]:
        sizes, places = self.sizes, self._best_places()
        alike: dict[Key, list[Step]] = defaultdict(list)
        for place in places:
            alike[sizes.key(place)].append(self._traced_lap(place))
        typical = {key: step for key, some in alike.items() if (step := typical_step(some))}
        traced_wall, busy, convolutions = (
            sizes.mean_step({key: getattr(step, name) for key, step in typical.items()})
            for name in ("wall_us", "busy_us", "convolution_us")
        )
        if traced_wall is None or busy is None or convolutions is None:
            why = "The traced calls do not cover a whole step"
            if self.cut:
                why = "The job went on for long with other work, so the trace was ended in mid-step"
            return None, [f"{why}{wall_only(self.wall)}."]
        notes, scale = [], 1.0
        if (wall := self.wall.step_us()) is None:
            wall = traced_wall
            notes.append("With so few steps, wall time was taken under the profiler, and is high.")
        elif not sizes.arrival_share and typical.keys() <= self.wall.by_size.keys():
            # Sizes that were not traced are taken to keep the GPU as busy as those that were.
            theirs = sizes.mean_step({key: self.wall.by_size[key] for key in typical})
            scale = wall / self.wall.drift / theirs if theirs and sizes.vary else 1.0
        busy, convolutions = scale * busy, scale * convolutions
        if not all(sizes.laps[place].is_whole for place in places):
            notes.append("The timed step runs from its first convolution to the recording's end.")
        if busy > (1 + STEP_NOISE) * wall:
            notes.append("The traced step was busy for longer than others took. Its time is given.")
        wall, busy, convolutions = (
            round(us, DIGITS) for us in (max(wall, busy), busy, convolutions)
        )
        return Step(wall, busy, convolutions, self.wall.startup()), notes + self.wall.remarks()

    def _remarks(self) -> Iterator[str]:
        if self.sizes.period > 1:
            yield (
                f"The job repeats itself after every {self.sizes.period} counted steps, as when "
                "its first layer runs several times. The typical step is one such cycle."
            )
        if self.sizes.vary:
            yield "The steps differ in their layers or sizes, so the step's times are means."

    def times(self) -> Times:
        # A cold lap may check results or fill caches.
        cold = [lap for place, lap in self.traced.items() if self.sizes.laps[place].is_new]
        warm = [lap for place, lap in self.traced.items() if not self.sizes.laps[place].is_new]
        step, notes = self._step()
        return Times(_row_times(self.cut, cold, warm), step, (*notes, *self._remarks()))
