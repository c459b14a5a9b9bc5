"""From the profiler's raw events to each lap's kernels, and the rows that launched them.

The hook marks each call, and within it each row that the call was counted in
(csrc/dispatch/hooked_call.cpp). It also labels each run of an algorithm with its pass
(csrc/aten/label.h).
"""

from __future__ import annotations

import bisect
import enum
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from convscope.rows.device_time import TimedCall
from convscope.rows.launches import Launch
from convscope.traces.arguments import CALLS
from convscope.traces.calls import BACKENDS

STEP_MARK, CALL_MARK, ROW_MARK = "convscope::step", "convscope::call", "convscope::row "
_CUDA_CALL = re.compile(r"cu(da)?[A-Z]\w*")
_RUN_LABEL = re.compile(r"(backward_data )?(forward|backward_data|backward_filter) (\S*)$")
_CONVOLUTION_OPERATORS = (*CALLS, *BACKENDS, "aten::convolution", "convscope::")
_ADDING_OPERATORS = ("aten::add_", "aten::sum")


class Place(enum.IntEnum):
    HOST = enum.auto()  # an operator, or a call into CUDA
    LABEL = enum.auto()
    GPU = enum.auto()
    GPU_LABEL = enum.auto()


class Event(NamedTuple):
    """`id` joins a kernel to its call into CUDA, and `operator_id` both to an operator's `id`.

    `thread` is torch's number for an operator's thread. `resource` is a kernel's GPU, or the
    system's number for the thread that called into CUDA.
    """

    name: str
    place: Place
    start_ns: int
    end_ns: int
    id: int
    operator_id: int
    thread: int
    resource: int


@dataclass
class TracedLap:
    launches: list[Launch] = field(default_factory=list)
    calls: list[TimedCall[int]] = field(default_factory=list)  # rows go by their place


class _Launched(NamedTuple):
    when_ns: int
    launch: Launch


class _Run(NamedTuple):
    """Of one algorithm."""

    event: Event
    pass_: str
    is_route: bool


def _runs(inside: Sequence[Event]) -> list[_Run]:
    labels = [(e, _RUN_LABEL.search(e.name)) for e in inside if e.place == Place.LABEL]
    # A label that names two passes does not tell them apart.
    return [_Run(e, m[2], m[3].startswith("route:")) for e, m in labels if m and not m[1]]


def _holds(event: Event, when_ns: int) -> bool:
    return event.start_ns <= when_ns <= event.end_ns


def _operator_at(when_ns: int, inside: Sequence[Event]) -> str:
    around = [e.name for e in inside if e.place == Place.HOST and _holds(e, when_ns)]
    name = next((name for name in around if not name.startswith(_CONVOLUTION_OPERATORS)), "")
    # PyTorch's im2col backends begin by copying the bias into the output.
    copies_bias = name == "aten::copy_" and any("slow_conv" in outer for outer in around)
    return "aten::add_" if copies_bias else name


def _timed_call(inside: Sequence[Event], launched: Sequence[_Launched]) -> TimedCall[int]:
    marks = [e.name.removeprefix(ROW_MARK).split() for e in inside if e.name.startswith(ROW_MARK)]
    rows = {pass_: int(place) for place, pass_, *_ in marks}
    tuned = {pass_ for _, pass_, *rest in marks if rest}
    runs = _runs(inside)
    last_runs = {run.pass_: run for run in runs}
    launches = []
    for when_ns, launch in launched:
        # What precedes a run, such as a copy into its layout, is done for it.
        run = next((run for run in runs if when_ns <= run.event.end_ns), runs[-1] if runs else None)
        operator = _operator_at(when_ns, inside)
        in_tuning = run and run.pass_ in tuned and when_ns < last_runs[run.pass_].event.start_ns
        if in_tuning and not operator:
            continue  # one of the autotuner's trials, or its preparations
        in_route = run and run.is_route and _holds(run.event, when_ns)
        if in_route and operator in _ADDING_OPERATORS:
            operator = ""  # its own sum, since it has kernels of ours for the bias
        pass_ = run.pass_ if run and last_runs.keys() == rows.keys() else None
        launches.append(launch._replace(operator=operator, pass_=pass_))
    return TimedCall(rows, launches)


def _launches_by_thread(events: Sequence[Event]) -> dict[int | None, list[_Launched]]:
    """In the order launched. Threads that the profiler did not follow come under None."""
    host = [event for event in events if event.place == Place.HOST]
    cuda_calls = {e.id: e for e in host if _CUDA_CALL.fullmatch(e.name)}
    operators = {e.id: e for e in host if "::" in e.name}
    threads = {
        call.resource: operators[call.operator_id].thread
        for call in cuda_calls.values()
        if call.operator_id in operators
    }
    origin_ns = min((event.start_ns for event in events), default=0)
    found: dict[int | None, list[_Launched]] = defaultdict(list)
    for kernel in (event for event in events if event.place == Place.GPU):
        start, end = ((ns - origin_ns) / 1e3 for ns in (kernel.start_ns, kernel.end_ns))
        launch = Launch(kernel.name, start, end, device=kernel.resource)
        if call := cuda_calls.get(kernel.id):
            found[threads.get(call.resource)].append(_Launched(call.start_ns, launch))
        elif operator := operators.get(kernel.operator_id):
            found[operator.thread].append(_Launched(operator.start_ns, launch))
        else:
            found[None].append(_Launched(kernel.start_ns, launch))
    return {thread: sorted(own, key=lambda item: item.when_ns) for thread, own in found.items()}


def traced_laps(events: Sequence[Event]) -> list[TracedLap]:
    """One for each step mark. A kernel belongs to the lap that launched it."""
    marks = sorted(event.start_ns for event in events if event.name == STEP_MARK)
    if not marks:
        return []
    laps = [TracedLap() for _ in marks]

    def lap_at(when_ns: int) -> TracedLap:
        return laps[max(bisect.bisect_right(marks, when_ns) - 1, 0)]

    launches = _launches_by_thread(events)
    for launched in launches.values():
        for when_ns, launch in launched:
            lap_at(when_ns).launches.append(launch)
    spans: dict[int, list[Event]] = defaultdict(list)
    for event in sorted(events, key=lambda event: (event.start_ns, -event.end_ns)):
        if event.place == Place.LABEL or (event.place == Place.HOST and "::" in event.name):
            spans[event.thread].append(event)
    for thread, own in spans.items():
        launched = launches.get(thread, [])
        starts, whens = [e.start_ns for e in own], [item.when_ns for item in launched]
        for call in (event for event in own if event.name == CALL_MARK):
            inside, made = own[_within(call, starts)], launched[_within(call, whens)]
            lap_at(call.start_ns).calls.append(_timed_call(inside, made))
    return laps


def _within(event: Event, times_ns: Sequence[int]) -> slice:
    return slice(
        bisect.bisect_left(times_ns, event.start_ns), bisect.bisect_left(times_ns, event.end_ns)
    )
