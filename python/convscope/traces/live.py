"""A running job's trace, put as a saved one has it, and cut into the steps that were marked."""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from convscope.rows.device_time import TimedCall
from convscope.traces.calls import CALL_MARK, look_inside
from convscope.traces.compiled_runs import TracedRun, traced_runs
from convscope.traces.replays import Grid, Match, ReplayedKernel, ReplayMatcher, TracedGraph
from convscope.traces.steps import step_times
from convscope.traces.stream import Batch, TraceEvent
from convscope.traces.timeline import timeline_of
from convscope.values.words import Work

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
    grid: Grid = ()


class TracedStep(NamedTuple):
    calls: list[TimedCall]
    busy_us: float = 0.0
    convolution_us: float = 0.0
    unmatched: Mapping[int, str] = {}  # replayed rows whose kernels are not certain, and why
    others: Mapping[Work, float] = {}
    compiled_runs: Sequence[TracedRun] = ()


class _Replay(NamedTuple):
    mark: ProfilerEvent
    kernels: list[int]  # by place among the events
    match: Match


def _replays(events: Sequence[ProfilerEvent], graphs: Sequence[TracedGraph]) -> Iterator[_Replay]:
    if not graphs:
        return
    matchers = {graph.mark: ReplayMatcher(graph) for graph in graphs}
    host = [event for event in events if event.where == HOST]
    mark_of = {e.id: e.operator_id for e in host if "GraphLaunch" in e.name}
    kernels: dict[int, list[int]] = defaultdict(list)
    for place, event in enumerate(events):
        if event.where == GPU and event.id in mark_of:
            kernels[mark_of[event.id]].append(place)
    for mark in (event for event in host if event.name in matchers):
        own = (events[place] for place in kernels[mark.id])
        ran = [ReplayedKernel(e.name, e.start_ns, e.grid) for e in own]
        yield _Replay(mark, kernels[mark.id], matchers[mark.name].match(ran))


def _as_saved(events: Sequence[ProfilerEvent], replays: Sequence[_Replay]) -> Iterator[TraceEvent]:
    """A replay's calls and launches are put on a thread of their own, within its mark."""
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

    ids, new_ids = itertools.count(max((e.id for e in events), default=0) + 1), {}
    for mark, kernels, match in replays:
        whole = saved(mark, "cpu_op", -1 - mark.thread, 0)
        start, length = whole.ts or 0.0, whole.dur or 0.0
        for name, opened, closed in match.spans:
            yield replace(
                whole, name=name, ts=start + opened * length, dur=(closed - opened) * length
            )
        for kernel, moment in match.launched.items():
            new_ids[kernels[kernel]] = id_ = next(ids)
            launch = saved(mark._replace(id=id_), "cuda_runtime", -1 - mark.thread, 0)
            yield replace(launch, ts=start + moment * length)
    for place, e in enumerate(events):
        if e.where == GPU:
            own = e._replace(id=new_ids[place]) if place in new_ids else e
            yield saved(own, "kernel", None, e.operator_id)


def traced_steps(
    events: Sequence[ProfilerEvent], gpu: int, graphs: Sequence[TracedGraph] = ()
) -> list[TracedStep]:
    """One for each step mark. The first also has whatever came before it, and all compiled runs."""
    replays = [*_replays(events, graphs)]
    timeline = timeline_of([Batch(list(_as_saved(events, replays)))])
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
    marks_ns = sorted(event.start_ns for event in events if event.name == STEP_MARK)
    unmatched = [dict[int, str]() for _ in marks]
    for replay in replays:
        unmatched[bisect.bisect(marks_ns, replay.mark.start_ns, 1) - 1] |= replay.match.unmatched
    windows = itertools.pairwise([-math.inf, *marks[1:], math.inf])
    times = step_times(timeline, windows, convolving, gpu)
    steps = [
        TracedStep(own, step.busy_us, step.convolution_us, doubts, step.others)
        if step
        else TracedStep(own, unmatched=doubts)
        for own, step, doubts in zip(calls, times, unmatched, strict=True)
    ]
    return [steps[0]._replace(compiled_runs=[*traced_runs(timeline)]), *steps[1:]]
