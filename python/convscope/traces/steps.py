"""Where a trace's steps begin and end, and how long a typical one took."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from convscope.rows.device_time import DIGITS, union_us
from convscope.rows.other_work import time_by_work
from convscope.rows.row import Step
from convscope.traces.calls import Call
from convscope.traces.timeline import STEP, Timeline


class Steps(NamedTuple):
    starts: list[float]  # of each step, on the host
    windows: list[tuple[float, float]]  # stretches of the host's time that hold one whole step
    note: str | None = None

    def number_at(self, time: float) -> int:
        return max(1, bisect.bisect_right(self.starts, time))

    def windows_without(self, times: Sequence[float]) -> list[tuple[float, float]]:
        """Those that hold none of these times, which are in order."""
        before = bisect.bisect_left
        return [(a, b) for a, b in self.windows if before(times, a) == before(times, b)]


def _marked(timeline: Timeline, calls: Sequence[Call]) -> list[tuple[float, float]]:
    places = timeline.named(name.startswith(STEP) for name in timeline.names)
    marks = sorted(
        zip(timeline.spans.start[places].tolist(), timeline.spans.end[places].tolist(), strict=True)
    )
    # The profiler opens one more step as it stops, in which nothing runs.
    starts = [call.start for call in calls]
    used = [m for m in marks if bisect.bisect(starts, m[0]) < bisect.bisect(starts, m[1])]
    return used if calls else marks


def _period(items: Sequence[Hashable]) -> int:
    """The length of the shortest run that gives them all when repeated."""
    count = len(items)
    lengths = (length for length in range(1, count + 1) if count % length == 0)
    return next(length for length in lengths if items[length:] == items[: count - length])


def _last_kernels(timeline: Timeline, call: Call) -> tuple[int, ...]:
    """The convolution proper, a transpose and the bias. The autotuner's trials come before."""
    return tuple(timeline.kernels.name[call.kernels.start : call.kernels.stop][-3:].tolist())


def _blocks_in_a_step(timeline: Timeline, calls: Sequence[Call], period: int) -> int:
    """A model of identical blocks repeats within a step. Other operators run at a step's end."""
    spans, gaps = timeline.spans, []
    for before, after in zip(calls[period - 1 :: period], calls[period::period], strict=False):
        between = slice(before.span, after.span)
        gaps.append(frozenset(spans.name[between][spans.start[between] >= before.end].tolist()))
    ends = [place for place, gap in enumerate(gaps, 1) if gap != gaps[0]]
    blocks = len(gaps) + 1
    is_regular = ends and blocks % ends[0] == 0 and ends == [*range(ends[0], blocks, ends[0])]
    return ends[0] if is_regular else 1


def _first_calls(timeline: Timeline, calls: Sequence[Call]) -> list[int]:
    """The places of the calls that open a step, as the recorder tells them."""
    if any(call.site.in_backward for call in calls):
        backward = [call.site.in_backward for call in calls]
        return [0, *(i for i in range(1, len(calls)) if backward[i - 1] and not backward[i])]
    # The input is left out, since its size may change from step to step.
    hints = [(c.site.layer, c.signature.weight or _last_kernels(timeline, c)) for c in calls]
    if not any(map(any, hints)):
        return []
    period = _period(hints)
    return [*range(0, len(calls), period * _blocks_in_a_step(timeline, calls, period))]


def find_steps(timeline: Timeline, calls: Sequence[Call]) -> Steps:
    if marks := _marked(timeline, calls):
        return Steps([start for start, _ in marks], marks)
    if not (firsts := _first_calls(timeline, calls)):
        return Steps([], [])
    # What precedes a step's first convolution is unknown, so a window runs from the last
    # convolution of one step to that of the next. This also leaves out the profiler's slow start.
    ends = [calls[i - 1].end for i in [*firsts[1:], len(calls)]]
    whole = (float(timeline.spans.start.min()), float(timeline.spans.end.max()))
    return Steps(
        [calls[i].start for i in firsts],
        list(itertools.pairwise(ends)) or [whole],
        "Steps were told from the order of the convolutions. The profiler's step() marks them.",
    )


def step_times(
    timeline: Timeline, windows: Iterable[tuple[float, float]], convolving: Iterable[int], gpu: int
) -> Iterator[Step | None]:
    """For each window, if it has a kernel. `convolving` are the convolutions' kernels, by place.

    A kernel belongs to the step that launched it, which lasts until that kernel is done.
    """
    kernels = timeline.kernels
    convolves = np.zeros(len(kernels.name), bool)
    convolves[np.fromiter(convolving, np.int64)] = True
    order = np.flatnonzero(kernels.device == gpu)
    order = order[np.argsort(kernels.launched[order], kind="stable")]
    launched, done = kernels.launched[order], np.maximum.accumulate(kernels.end[order])
    for opened, closed in windows:
        first, last = np.searchsorted(launched, [opened, closed])
        if first == last:
            yield None
            continue
        own = order[first:last]
        starts, ends, inside = kernels.start[own], kernels.end[own], convolves[own]
        begin = min(max(opened, done[first - 1]) if first else opened, starts.min())
        wall = round(float(max(closed, done[last - 1]) - begin), DIGITS)
        names = [timeline.names[number] for number in kernels.name[own].tolist()]
        others = time_by_work(names, starts, ends, inside)
        yield Step(
            wall, union_us(starts, ends), union_us(starts[inside], ends[inside]), None, others
        )
