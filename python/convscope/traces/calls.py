"""Finds the convolution calls in a timeline, with what surrounds each and what it launched."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from convscope.rows.launches import DATA, FILTER, KernelLaunch, pass_named_by
from convscope.traces.arguments import BACKWARD, CALLS, FORWARD, Signature, signature_of
from convscope.traces.timeline import (
    COMPILED,
    COMPILING,
    MODULE,
    NONE,
    NUMBERED,
    RUN_LABEL,
    Timeline,
)
from convscope.values.words import FUSED, KernelKind

AUTOGRAD = "autograd::engine::evaluate_function"
# The operator below a forward call names the backend, as the recorder spells it.
BACKENDS = {
    "aten::cudnn_convolution_relu": FUSED,
    "aten::cudnn_convolution_add_relu": FUSED,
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
# While a job is traced live, the hook marks each call, and within it each row that the call was
# counted in: its place, its pass, and whether it was autotuned (csrc/dispatch/hooked_call.cpp).
CALL_MARK, ROW_MARK = "convscope::call", "convscope::row "
_CONVOLUTION_OPERATORS = (*CALLS, *BACKENDS, "aten::convolution", "convscope::")
_ADDING_OPERATORS = ("aten::add_", "aten::sum")


class Site(NamedTuple):
    """Where in the program a call was made."""

    layer: str | None = None
    model: str | None = None
    compiled: bool = False
    in_backward: bool = False  # a backward call, or a forward that checkpointing repeats
    compiling: bool = False  # the compiler made it, to trace or to tune


class Inner(NamedTuple):
    """An operator within a call, or the run of an algorithm, which goes by its pass."""

    name: str
    start: float
    end: float
    is_route: bool = False


class Contents(NamedTuple):
    """Of one call."""

    backend: str | None  # if an operator names it
    rows: dict[str, int]  # by pass, if the hook marked them
    launches: dict[int, KernelLaunch]  # by place in the timeline's kernels


class Call(NamedTuple):
    span: int  # its place in the timeline's spans
    start: float
    end: float
    signature: Signature
    site: Site
    sequence: int  # autograd's number, or NONE
    kernels: range  # places in the timeline's kernels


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
        sequence = numbers[-1] if numbers else NONE
        call = Call(place, start, end, found, site, sequence, timeline.kernels_of(place))
    if call:
        yield call


def find_calls(timeline: Timeline) -> list[Call]:
    """In the order made."""
    return sorted(_outermost_calls(timeline), key=lambda call: call.start)


@functools.lru_cache(1024)
def _backend_named(operator: str) -> str | None:
    return next((name for start, name in BACKENDS.items() if operator.startswith(start)), None)


def look_inside(timeline: Timeline, span: int) -> Contents:
    """The one way from a call to its launches, each with the operator and the pass that made it."""
    spans, kernels, names = timeline.spans, timeline.kernels, timeline.names
    inside = slice(span, timeline.during(span, spans.thread, spans.start).stop)
    backend, rows, tuned, im2col_end = None, {}, set(), -math.inf
    operators, runs = list[Inner](), list[Inner]()
    columns = (column[inside].tolist() for column in (spans.name, spans.start, spans.end))
    for number, start, end in zip(*columns, strict=True):
        if named := _backend_named(name := names[number]):
            backend = backend or named
            im2col_end = max(im2col_end, end) if named.startswith("slow") else im2col_end
        elif name.startswith(ROW_MARK):
            _, place, pass_, *is_tuned = name.split()
            rows[pass_] = int(place)
            tuned |= {pass_} if is_tuned else set()
        elif " " in name and (label := RUN_LABEL.search(name)):
            if not label[1]:  # one that names two passes does not tell them apart
                runs.append(Inner(label[2], start, end, label[3].startswith("route:")))
        elif not (name.startswith(_CONVOLUTION_OPERATORS) or _at(start, operators)):
            # PyTorch's im2col backends begin by copying the bias into the output.
            copies_bias = name == "aten::copy_" and start < im2col_end
            operators.append(Inner("aten::add_" if copies_bias else name, start, end))

    places, last_runs = timeline.kernels_of(span), {run.name: run for run in runs}
    here, launches = slice(places.start, places.stop), {}
    fields = (kernels.launched, kernels.name, kernels.start, kernels.end, kernels.device)
    launched, *rest = (column[here].tolist() for column in fields)
    for kernel, when, number, start, end, device in zip(places, launched, *rest, strict=True):
        operator, served = _at(when, operators), None
        if runs:
            # What precedes a run, such as a copy into its layout, is done for it.
            run = next((run for run in runs if when <= run.end), runs[-1])
            if run.name in tuned and when < last_runs[run.name].start and not operator:
                continue  # one of the autotuner's trials, or its preparations
            if run.is_route and run.start <= when <= run.end and operator in _ADDING_OPERATORS:
                operator = ""  # its own sum, since it has kernels of ours for the bias
            served = run.name if len(last_runs) == 2 else None
        launches[kernel] = KernelLaunch(names[number], start, end, operator, device, served)
    if not runs and names[spans.name[span]].endswith("backward"):
        launches = _with_passes(launches, launched, operators)
    return Contents(backend, rows, launches)


def _at(when: float, operators: list[Inner]) -> str:
    """The name of the one that was running, if any was."""
    before = bisect.bisect_right(operators, when, key=lambda operator: operator.start)
    return operators[before - 1].name if before and when < operators[before - 1].end else ""


def _with_passes(
    launches: dict[int, KernelLaunch], launched: list[float], operators: list[Inner]
) -> dict[int, KernelLaunch]:
    """cuDNN's filter pass begins with the call's only `aten::empty`, for the gradient.

    That tells the passes apart where names cannot, as between two matrix products.
    """
    marks = [operator.start for operator in operators if operator.name == "aten::empty"]
    if len(marks) != 1:
        return launches
    marked = {
        place: KernelLaunch(*launch[:-1], pass_=DATA if when < marks[0] else FILTER)
        for (place, launch), when in zip(launches.items(), launched, strict=True)
    }
    proper = [launch for launch in marked.values() if launch.kind == KernelKind.CONVOLUTION]
    agrees = all(pass_named_by(launch.name) in (None, launch.pass_) for launch in proper)
    return marked if agrees and len({launch.pass_ for launch in proper}) == 2 else launches
