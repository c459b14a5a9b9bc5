"""Finds the convolution calls in a timeline, with what surrounds each and what it launched."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convscope.rows.launches import DATA, FILTER, Launch, pass_named_by
from convscope.traces.arguments import BACKWARD, CALLS, FORWARD, Signature, signature_of
from convscope.traces.timeline import COMPILED, COMPILING, MODULE, NONE, NUMBERED, Timeline
from convscope.values.words import KernelKind

AUTOGRAD = "autograd::engine::evaluate_function"
# The operator below a forward call names the backend, as the recorder spells it.
BACKENDS = {
    "aten::cudnn_convolution": "cudnn",
    "aten::miopen_": "miopen",
    "aten::_conv_depthwise2d": "cuda_depthwise2d",
    "aten::thnn_conv_depthwise2d": "cuda_depthwise2d",
    "aten::conv_depthwise3d": "cuda_depthwise3d",
    "aten::mkldnn_convolution_transpose": "mkldnn_transpose",
    "aten::mkldnn_convolution": "mkldnn",
    "aten::_nnpack_spatial_convolution": "nnpack",
    "aten::_mps_convolution": "mps",
    "aten::thnn_conv2d": "slow2d",
    "aten::_slow_conv2d": "slow2d",
    "aten::slow_conv3d": "slow3d",
    "aten::slow_conv_dilated2d": "slow_dilated2d",
    "aten::slow_conv_dilated3d": "slow_dilated3d",
    "aten::slow_conv_transpose2d": "slow_transpose2d",
    "aten::slow_conv_transpose3d": "slow_transpose3d",
}


class Site(NamedTuple):
    """Where in the program a call was made."""

    layer: str | None = None
    model: str | None = None
    compiled: bool = False
    in_backward: bool = False  # a backward call, or a forward that checkpointing repeats
    compiling: bool = False  # the compiler made it, to trace or to tune


class Inner(NamedTuple):
    """An operator within a call."""

    name: str
    start: float
    end: float


@dataclass(slots=True)
class Call:
    span: int  # its place in the timeline's spans
    start: float
    end: float
    signature: Signature
    site: Site
    sequence: int  # autograd's number, or NONE
    kernels: range = range(0)  # places in the timeline's kernels


def _is_context(name: str) -> bool:
    return (
        name in NUMBERED
        or name.startswith((MODULE, AUTOGRAD, *COMPILED))
        or name.endswith(COMPILING)
    )


def _site(around: tuple[str, ...], backward: bool) -> Site:
    scopes = [name for name in around if name.startswith((MODULE, *COMPILED))]
    # A module within a compiled region ran eagerly, after a break in the graph.
    compiled = bool(scopes) and not scopes[-1].startswith(MODULE)
    modules = [name.removeprefix(MODULE) for name in scopes if name.startswith(MODULE)]
    named = bool(modules) and not compiled
    return Site(
        layer=".".join(modules[1:]) if named else None,
        model=modules[0].rpartition("_")[0] if named else None,
        compiled=compiled,
        in_backward=backward or any(name.startswith(AUTOGRAD) for name in around),
        compiling=any(name.endswith(COMPILING) for name in around),
    )


def _outermost_calls(timeline: Timeline) -> Iterator[Call]:
    names, spans = timeline.names, timeline.spans
    site_of = functools.cache(_site)

    @functools.cache
    def signature(name: str, arguments: int) -> Signature:
        return signature_of(name, timeline.arguments[arguments])

    around: list[tuple[str, float, int]] = []  # name, end and detail of each open span
    call, thread = None, NONE
    for place in map(int, timeline.named(name in CALLS or _is_context(name) for name in names)):
        name, detail = names[spans.name[place]], int(spans.detail[place])
        start, end = float(spans.start[place]), float(spans.end[place])
        if call and (spans.thread[place] != thread or start >= call.end):
            yield call
            call = None
        if spans.thread[place] != thread:
            around, thread = [], spans.thread[place]
        while around and around[-1][1] <= start:
            around.pop()
        if name not in CALLS:
            around.append((name, end, detail))
            continue
        found = signature(name, detail)
        # Autocast and tensor subclasses enter an operator twice, and the inner one has the types
        # that ran. Any other convolution within a call is part of how that call runs.
        if call and (name not in (FORWARD, BACKWARD) or found.input != call.signature.input):
            continue
        numbers = [number for outer, _, number in around if outer in NUMBERED and number != NONE]
        context = tuple(outer for outer, _, _ in around if outer not in NUMBERED)
        site = site_of(context, found.backward)
        call = Call(place, start, end, found, site, numbers[-1] if numbers else NONE)
    if call:
        yield call


def find_calls(timeline: Timeline) -> list[Call]:
    """In the order made."""
    kernels, calls = timeline.kernels, list(_outermost_calls(timeline))
    for call in calls:
        thread = timeline.spans.thread[call.span]
        low, high = np.searchsorted(kernels.thread, [thread, thread + 1])
        first, last = low + np.searchsorted(kernels.launched[low:high], [call.start, call.end])
        call.kernels = range(first, last)
    return sorted(calls, key=lambda call: call.start)


@functools.lru_cache(1024)
def _backend_named(operator: str) -> str | None:
    return next((name for start, name in BACKENDS.items() if operator.startswith(start)), None)


def look_inside(timeline: Timeline, call: Call) -> tuple[str | None, list[Launch]]:
    """The backend, if an operator names it, and the launches."""
    spans, names = timeline.spans, timeline.names
    backend, inner, place = None, list[Inner](), call.span
    thread = spans.thread[place]
    while (
        place < len(spans.name) and spans.thread[place] == thread and spans.start[place] < call.end
    ):
        name = names[spans.name[place]]
        if named := _backend_named(name):
            backend = backend or named
        elif name not in CALLS and not (inner and spans.start[place] < inner[-1].end):
            inner.append(Inner(name, float(spans.start[place]), float(spans.end[place])))
        place += 1
    here = slice(call.kernels.start, call.kernels.stop)
    kernels, starts = timeline.kernels, [operator.start for operator in inner]
    launched: list[float] = kernels.launched[here].tolist()

    def operator_at(when: float) -> str:
        before = bisect.bisect_right(starts, when)
        name = inner[before - 1].name if before and when < inner[before - 1].end else ""
        # PyTorch's im2col backends begin by copying the bias into the output.
        copies_bias = name == "aten::copy_" and backend and backend.startswith("slow")
        return "aten::add_" if copies_bias else name

    launches = list(
        map(
            Launch,
            [names[name] for name in kernels.name[here].tolist()],
            kernels.start[here].tolist(),
            kernels.end[here].tolist(),
            map(operator_at, launched),
            kernels.device[here].tolist(),
        )
    )
    if call.signature.backward:
        launches = _with_passes(launches, launched, inner)
    return backend, launches


def _with_passes(launches: list[Launch], launched: list[float], inner: list[Inner]) -> list[Launch]:
    """cuDNN's filter pass begins with the call's only `aten::empty`, for the gradient.

    That tells the passes apart where names cannot, as between two matrix products.
    """
    marks = [operator.start for operator in inner if operator.name == "aten::empty"]
    if len(marks) != 1:
        return launches
    marked = [
        Launch(*launch[:-1], pass_=DATA if when < marks[0] else FILTER)
        for launch, when in zip(launches, launched, strict=True)
    ]
    proper = [launch for launch in marked if launch.kind == KernelKind.CONVOLUTION]
    agrees = all(pass_named_by(launch.name) in (None, launch.pass_) for launch in proper)
    return marked if agrees and len({launch.pass_ for launch in proper}) == 2 else launches
