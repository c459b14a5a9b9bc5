"""Calls that have only some of their kernels, as when the profiler runs out of buffers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from convscope.traces.calls import Call
from convscope.traces.timeline import Timeline


def _cut_off(timeline: Timeline, calls: Sequence[Call]) -> Iterator[Call]:
    """Where launches are dropped along with their kernels, tracing may end within a call."""
    timed = [call for call in calls if call.kernels]
    if not timed or (last := timed[-1]).end < timeline.kernels.launched.max():
        return
    # The fewest, since the autotuner's trials add to some calls.
    if alike := [len(call.kernels) for call in timed[:-1] if call.signature == last.signature]:
        if len(last.kernels) < min(alike):
            yield last
    elif last is not calls[-1]:
        # With nothing to compare it with, a whole call is one that returns soon after a launch.
        launched = timeline.kernels.launched[last.kernels.start : last.kernels.stop]
        if last.end - launched[-1] > np.diff(launched, prepend=last.start).max():
            yield last


def incomplete(timeline: Timeline, calls: Sequence[Call]) -> set[int]:
    """Their spans."""
    found = [*_cut_off(timeline, calls)]
    if timeline.lost.size:
        found += (call for call in calls if timeline.during(call.span, *timeline.lost))
    return {call.span for call in found if call.kernels}
