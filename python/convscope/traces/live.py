"""A running job's trace, put as a saved one has it, and cut into the steps that were marked."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from convscope.rows.device_time import TimedCall
from convscope.traces.calls import CALL_MARK, look_inside
from convscope.traces.steps import step_times
from convscope.traces.stream import Batch, TraceEvent
from convscope.traces.timeline import timeline_of

STEP_MARK = "convscope::step"
HOST, LABEL, GPU, GPU_LABEL = range(1, 5)  # the host has operators, and calls into CUDA
_CUDA_CALL = re.compile(r"cu(da)?[A-Z]\w*")
_LINKS = b'{"correlation": %d, "External id": %d, "device": %d}'


class ProfilerEvent(NamedTuple):
    """`id` joins a kernel to its call into CUDA, and `operator_id` both to an operator's `id`.

    `thread` is torch's number for an operator's thread. `resource` is a kernel's GPU, or the
    system's number for the thread that called into CUDA.
    """

    name: str
    where: int
    start_ns: int
    end_ns: int
    id: int
    operator_id: int
    thread: int
    resource: int


class TracedStep(NamedTuple):
    calls: list[TimedCall]
    busy_us: float = 0.0
    convolution_us: float = 0.0


def _as_saved(events: Sequence[ProfilerEvent]) -> Iterator[TraceEvent]:
    host = [event for event in events if event.where == HOST]
    operators = {e.id: e for e in host if "::" in e.name}
    launches = [e for e in host if _CUDA_CALL.fullmatch(e.name)]
    # A thread that the profiler did not follow has no number of torch's.
    threads = {
        e.resource: operators[e.operator_id].thread for e in launches if e.operator_id in operators
    }
    origin_ns = min((event.start_ns for event in events), default=0)

    def saved(e: ProfilerEvent, category: str, thread: int | None, operator: int) -> TraceEvent:
        times = (e.start_ns - origin_ns) / 1e3, (e.end_ns - e.start_ns) / 1e3
        links = msgspec.Raw(_LINKS % (e.id, operator, e.resource))
        return TraceEvent("X", category, e.name, None, thread, *times, links)

    yield from (saved(e, "cpu_op", e.thread, e.id) for e in host if "::" in e.name)
    yield from (saved(e, "user_annotation", e.thread, 0) for e in events if e.where == LABEL)
    yield from (saved(e, "cuda_runtime", threads.get(e.resource), 0) for e in launches)
    yield from (saved(e, "kernel", None, e.operator_id) for e in events if e.where == GPU)


def traced_steps(events: Sequence[ProfilerEvent], gpu: int) -> list[TracedStep]:
    """One for each step mark. The first also has whatever came before it."""
    timeline = timeline_of([Batch(list(_as_saved(events)))])
    starts, names = timeline.spans.start, timeline.names
    if not (marks := sorted(starts[timeline.named(name == STEP_MARK for name in names)].tolist())):
        return []
    calls, convolving = [list[TimedCall]() for _ in marks], list[int]()
    for span in timeline.named(name == CALL_MARK for name in names).tolist():
        _, rows, launches = look_inside(timeline, span)
        calls[bisect.bisect(marks, starts[span], 1) - 1].append(
            TimedCall(rows, [*launches.values()])
        )
        convolving += launches if rows else ()
    windows = itertools.pairwise([-math.inf, *marks[1:], math.inf])
    return [
        TracedStep(own, step.busy_us, step.convolution_us) if step else TracedStep(own)
        for own, step in zip(calls, step_times(timeline, windows, convolving, gpu), strict=True)
    ]
