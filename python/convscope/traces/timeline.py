"""A trace's operators and kernels as columns of numbers.

The profiler writes all operators and then all kernels, so nothing can be matched until the end.
"""

from __future__ import annotations

import enum
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from convscope.traces.arguments import CALLS, Arguments
from convscope.traces.stream import Batch, Event

T = TypeVar("T", bound=Hashable)
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
NONE = -1


class Category(enum.Enum):
    OPERATOR = enum.auto()
    ANNOTATION = enum.auto()
    LAUNCH = enum.auto()
    KERNEL = enum.auto()


CATEGORIES = {
    "cpu_op": Category.OPERATOR,
    "user_annotation": Category.ANNOTATION,
    "python_function": Category.ANNOTATION,
    "cuda_runtime": Category.LAUNCH,
    "cuda_driver": Category.LAUNCH,
    "kernel": Category.KERNEL,
    "gpu_memset": Category.KERNEL,
    "gpu_memcpy": Category.KERNEL,
    # As torch 1 spells them.
    "Operator": Category.OPERATOR,
    "Runtime": Category.LAUNCH,
    "Kernel": Category.KERNEL,
    "Memset": Category.KERNEL,
    "Memcpy": Category.KERNEL,
}
MODULE = "nn.Module: "
STEP = "ProfilerStep#"
COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
COMPILING = "(dynamo_timed)"
# Autograd gives a forward operator and its backward node the same number.
NUMBERED = ("aten::convolution", "ConvolutionBackward0")


class Links(msgspec.Struct, gc=False):
    correlation: int = NONE  # joins a launch to its kernel
    external: int | None = msgspec.field(name="External id", default=None)
    sequence: int = msgspec.field(name="Sequence number", default=NONE)
    device: int = 0


_LINKS = msgspec.json.Decoder(list[Links | None], strict=False)
_ARGUMENTS = msgspec.json.Decoder(Arguments | None, strict=False)
_NO_LINKS = Links()


class Numbering(dict[T, int], Generic[T]):
    """Gives each new key the next number."""

    def __missing__(self, key: T) -> int:
        self[key] = len(self)
        return self[key]


@dataclass
class Spans:
    """What the host ran, by thread and then by start, with outer spans before inner ones."""

    name: Ints
    thread: Ints
    start: Floats
    end: Floats
    detail: Ints  # a convolution's place in `arguments`, or a NUMBERED operator's number


@dataclass
class Kernels:
    """What the GPUs ran, by the thread that launched it and then by when."""

    name: Ints
    device: Ints
    start: Floats
    end: Floats
    thread: Ints
    launched: Floats


@dataclass
class Timeline:
    """Times are microseconds from the first event."""

    names: list[str]
    arguments: list[Arguments]
    spans: Spans
    kernels: Kernels
    lost: Floats  # the thread and time of each launch whose kernel the profiler did not keep
    graph_launches: int
    trailer: Batch

    def named(self, matches: Iterable[bool]) -> Ints:
        """The places of the spans whose name is marked in `matches`, which follows `names`."""
        return np.flatnonzero(np.fromiter(matches, bool)[self.spans.name])


class _Columns:
    def __init__(self) -> None:
        self.names, self.arguments = Numbering[str](), Numbering[Arguments]()
        self.threads = Numbering[tuple[object, object]]()
        # Each holds its rows end to end. Doubles are exact for every id that the profiler gives.
        #   spans: name, thread, start, end, detail, external id
        #   launches: correlation, thread, start, whether of a kernel
        #   kernels: name, device, start, end, correlation, external id
        self.spans, self.launches, self.kernels = array("d"), array("d"), array("d")
        self.origin: float | None = None
        self.graph_launches = 0

    def add(self, events: list[Event]) -> None:
        """Works column by column, since a loop over events would take most of the reading time."""
        sorted_events: dict[Category, list[Event]] = {category: [] for category in Category}
        lists = {cat: sorted_events[category] for cat, category in CATEGORIES.items()}
        for event in events:
            if event.ph == "X" and event.ts is not None and event.name:
                if event.cat in lists:
                    lists[event.cat].append(event)
                elif not event.cat and "aten::" in event.name:  # torch.autograd.profiler's
                    sorted_events[Category.OPERATOR].append(event)
        scopes = [e for e in sorted_events[Category.ANNOTATION] if _is_scope(e.name)]
        self._add_spans(sorted_events[Category.OPERATOR] + scopes)
        self._add_launches(sorted_events[Category.LAUNCH])
        self._add_kernels(sorted_events[Category.KERNEL])

    def _times(self, events: list[Event]) -> tuple[Floats, Floats]:
        starts = np.array([event.ts for event in events], np.float64)
        if self.origin is None and events:
            self.origin = float(starts[0])
        # Stamps are so large that adding a duration to one would round it.
        starts -= self.origin or 0
        ends = starts + np.maximum([event.dur or 0 for event in events], 0)
        if not np.isfinite(ends).all():
            raise OverflowError("a time is not a finite number")
        return starts, ends

    def _threads(self, events: list[Event]) -> list[int]:
        return [self.threads[event.pid, event.tid] for event in events]

    def _names(self, events: list[Event]) -> list[int]:
        return [self.names[event.name] for event in events]

    def _add_spans(self, events: list[Event]) -> None:
        links = _links(events)
        details = [NONE] * len(events)
        for place, event in enumerate(events):
            if event.name in CALLS:
                details[place] = self.arguments[_ARGUMENTS.decode(event.args) or Arguments()]
            elif event.name in NUMBERED:
                details[place] = links[place].sequence
        external = [link.external or NONE for link in links]
        _append(
            self.spans,
            self._names(events),
            self._threads(events),
            *self._times(events),
            details,
            external,
        )

    def _add_launches(self, events: list[Event]) -> None:
        self.graph_launches += sum("GraphLaunch" in event.name for event in events)
        correlations = [link.correlation for link in _links(events)]
        of_kernels = ["LaunchKernel" in event.name for event in events]
        starts = self._times(events)[0]
        _append(self.launches, correlations, self._threads(events), starts, of_kernels)

    def _add_kernels(self, events: list[Event]) -> None:
        links = _links(events)
        _append(
            self.kernels,
            self._names(events),
            [link.device for link in links],
            *self._times(events),
            [link.correlation for link in links],
            [link.external or NONE for link in links],
        )


def _links(events: list[Event]) -> list[Links]:
    found = _LINKS.decode(b"[" + b",".join([event.args for event in events]) + b"]")
    return [links or _NO_LINKS for links in found]


def _append(rows: array[float], *columns: ArrayLike) -> None:
    rows.frombytes(np.array(columns, np.float64).T.tobytes())


def _is_scope(name: str) -> bool:
    return name.startswith((MODULE, STEP, *COMPILED)) or name.endswith(COMPILING)


def _rows(values: array[float], width: int) -> Floats:
    return np.asarray(values).reshape(-1, width)


def _look_up(wanted: Floats, keys: Floats) -> Ints:
    """Each wanted id's place among `keys`, or NONE."""
    if not len(keys):
        return np.full(len(wanted), NONE)
    order = np.argsort(keys, kind="stable")
    places = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return np.where((keys[places] == wanted) & (wanted != NONE), places, NONE)


def _launched_by(kernels: Floats, launches: Floats, spans: Floats) -> tuple[Floats, Floats]:
    """Each kernel's host thread, and when it was launched."""
    thread, when = np.full(len(kernels), float(NONE)), kernels[:, 2].copy()
    launch = _look_up(kernels[:, 4], launches[:, 0])
    seen = launch != NONE
    thread[seen], when[seen] = launches[launch[seen], 1], launches[launch[seen], 2]
    # Some traces lack a launch, or number its thread in another way than the operators'. The
    # operator that the kernel names comes second, since some releases name the wrong one.
    lost = np.flatnonzero(~np.isin(thread, np.unique(spans[:, 1])))
    if len(lost):
        operator = _look_up(kernels[lost, 5], spans[:, 5])
        lost, operator = lost[operator != NONE], operator[operator != NONE]
        thread[lost] = spans[operator, 1]
        when[lost] = np.where(seen[lost], when[lost], spans[operator, 2])
    return thread, when


def _lost(kernels: Floats, launches: Floats) -> Floats:
    own = launches[(launches[:, 3] > 0) & (launches[:, 0] != NONE)]
    return own[~np.isin(own[:, 0], kernels[:, 4]), 1:3]


def timeline_of(batches: Iterable[Batch]) -> Timeline:
    columns, trailer = _Columns(), Batch([])
    for trailer in batches:
        columns.add(trailer.events)
        trailer.events = []
    spans, kernels = _rows(columns.spans, 6), _rows(columns.kernels, 6)
    thread, launched = _launched_by(kernels, _rows(columns.launches, 4), spans)
    lost = _lost(kernels, _rows(columns.launches, 4))
    del columns.launches

    def whole(values: Floats) -> Ints:
        return values.astype(np.int64)

    by = np.lexsort((kernels[:, 4], launched, thread))
    gpu = Kernels(
        name=whole(kernels[by, 0]),
        device=whole(kernels[by, 1]),
        start=kernels[by, 2],
        end=kernels[by, 3],
        thread=whole(thread[by]),
        launched=launched[by],
    )
    del kernels, columns.kernels
    by = np.lexsort((-spans[:, 3], spans[:, 2], spans[:, 1]))
    host = Spans(
        name=whole(spans[by, 0]),
        thread=whole(spans[by, 1]),
        start=spans[by, 2],
        end=spans[by, 3],
        detail=whole(spans[by, 4]),
    )
    names, arguments = list(columns.names), list(columns.arguments)
    return Timeline(names, arguments, host, gpu, lost, columns.graph_launches, trailer)
