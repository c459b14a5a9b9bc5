"""What timing a job has found, and how that follows from its steps."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from convscope.rows.device_time import DIGITS, row_times, typical_step
from convscope.rows.kernels import RowTime
from convscope.rows.row import Step
from convscope.values.units import show_duration
from convscope.values.words import Work

if TYPE_CHECKING:
    from convscope.steps.sizes import SizeKey, Sizes
    from convscope.steps.wall_time import WallTime
    from convscope.traces.compiled_runs import TracedRun
    from convscope.traces.live import TracedStep

# Wall and busy time come from different steps, which differ by this much with no cause to name.
STEP_NOISE = 0.05


@dataclass(frozen=True)
class Times:
    rows: Mapping[int, RowTime] = field(default_factory=dict)  # by the row's place
    step: Step | None = None
    notes: tuple[str, ...] = ()
    unmatched: int = 0  # replayed rows that have no time, for a reason that a note gives
    compiled_runs: Sequence[TracedRun] = ()
    ended_waiting: bool = False  # the job ended while the trace waited for its wall time

    @staticmethod
    def none(why: str) -> Times:
        return Times(notes=(f"Nothing was timed: {why}.",))


def wall_only(wall: WallTime) -> str:
    """To end a note with, where there is no trace of a step."""
    if not (step_us := wall.step_us()):
        return ""
    startup = wall.startup()
    return f"; a step took {show_duration(step_us)}" + (f". {startup}"[:-1] if startup else "")


def _best_places(sizes: Sizes, traced: Collection[int]) -> Iterator[int]:
    """For each part of a cycle: warm steps if there are any, and among those the whole ones."""
    steps, new_is_usual = sizes.steps, sizes.arrival_share
    for part in range(sizes.period):
        places = [place for place in traced if place % sizes.period == part]
        warm = [p for p in places if p and (new_is_usual or not steps[p].is_new)] or places
        yield from [place for place in warm if steps[place].is_whole] or warm


def _others(sizes: Sizes, typical: Mapping[SizeKey, Step], total_us: float) -> dict[Work, float]:
    """`total_us`, split as the traced steps' other work is."""
    means = {
        work: sizes.mean_step({key: step.others.get(work, 0) for key, step in typical.items()}) or 0
        for work in Work
    }
    ranked = sorted(filter(means.get, means), key=lambda work: -means[work])
    return {work: round(total_us * means[work] / sum(means.values()), DIGITS) for work in ranked}


def _step(
    sizes: Sizes, wall: WallTime, traced: Mapping[int, TracedStep], notes: list[str]
) -> Step | None:
    """None unless they cover a whole cycle. Adds to `notes`."""
    places = list(_best_places(sizes, traced))
    alike: dict[SizeKey, list[Step]] = defaultdict(list)
    for place in places:
        one, took_us = traced[place], sizes.steps[place].wall_us
        whole = Step(took_us, one.busy_us, one.convolution_us, others=dict(one.others))
        alike[sizes.key(place)].append(whole)
    typical = {key: step for key, some in alike.items() if (step := typical_step(some))}
    traced_us, busy, convolutions = (
        sizes.mean_step({key: getattr(step, name) for key, step in typical.items()})
        for name in ("wall_us", "busy_us", "convolution_us")
    )
    if traced_us is None or busy is None or convolutions is None:
        return None
    if (wall_us := wall.step_us()) is None:
        wall_us = traced_us
        notes.append("With so few steps, wall time was taken under the profiler, and is high.")
    elif sizes.vary and not sizes.arrival_share and typical.keys() <= wall.by_size.keys():
        # Sizes that were not traced are taken to keep the GPU as busy as those that were.
        theirs = sizes.mean_step({key: wall.by_size[key] for key in typical})
        scale = wall_us / wall.drift / theirs if theirs else 1.0
        busy, convolutions = scale * busy, scale * convolutions
    if not all(sizes.steps[place].is_whole for place in places):
        notes.append("The timed step runs from its first convolution to the recording's end.")
    if busy > (1 + STEP_NOISE) * wall_us:
        notes.append("The traced step was busy for longer than others took. Its time is given.")
    notes += wall.remarks()
    wall_us, busy, convolutions = (
        round(t, DIGITS) for t in (max(wall_us, busy), busy, convolutions)
    )
    others = _others(sizes, typical, busy - convolutions)
    return Step(wall_us, busy, convolutions, wall.startup(), others)


def times_of(
    sizes: Sizes, wall: WallTime, traced: Mapping[int, TracedStep], cut: Sequence[TracedStep]
) -> Times:
    """`traced` goes by a step's place. `cut` are steps in the middle of which the trace ended."""
    notes: list[str] = []
    matched = {place: one for place, one in traced.items() if not one.unmatched}
    if not (step := _step(sizes, wall, matched, notes)):
        why = "The traced calls do not cover a whole step"
        if cut:
            why = "The job went on for long with other work, so the trace was ended in mid-step"
        if len(matched) < len(traced):
            why = "Not all of a CUDA graph's calls were timed, so the step's share is unknown"
        notes.append(f"{why}{wall_only(wall)}.")
    if sizes.period > 1:
        notes.append(
            f"The job repeats itself after every {sizes.period} counted steps, as when "
            "its first layer runs several times. The typical step is one such cycle."
        )
    if sizes.vary:
        notes.append("The steps differ in their layers or sizes, so the step's times are means.")
    # A cold step may check results or fill caches, and serves only for rows that no warm one has.
    cold = [one for place, one in traced.items() if sizes.steps[place].is_new]
    warm = [one for place, one in traced.items() if not sizes.steps[place].is_new]
    groups = (row_times(call for one in group for call in one.calls) for group in (cut, cold, warm))
    rows = {place: time for group in groups for place, time in group.items() if time.kernels}
    unmatched = {place: why for one in (*cut, *cold, *warm) for place, why in one.unmatched.items()}
    reasons = Counter(why for place, why in unmatched.items() if place not in rows)
    if reasons:
        notes.append(
            f"{reasons.total()} of the rows have no time, since a replay's kernels could not be "
            f"matched to them: {reasons.most_common(1)[0][0]}."
        )
    runs = [run for one in (*traced.values(), *cut) for run in one.compiled_runs]
    return Times(rows, step, tuple(notes), reasons.total(), runs)
