"""A trace's operators and kernels as columns of numbers, whether it is live or was saved.

The profiler writes all operators and then all kernels, so nothing can be matched until the end.
"""

from __future__ import annotations

import itertools
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from convscope.traces.arguments import CALLS, SavedInputs
from convscope.traces.stream import Batch, TraceEvent

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
NONE = -1

OPERATORS = ("cpu_op", "Operator")  # those with capitals are as torch 1 spells them
ANNOTATIONS = ("user_annotation", "python_function")
LAUNCHES = ("cuda_runtime", "cuda_driver", "Runtime")
KERNELS = ("kernel", "gpu_memset", "gpu_memcpy", "Kernel", "Memset", "Memcpy")
MODULE = "nn.Module: "
STEP = "ProfilerStep#"
COMPILED = ("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph")
COMPILING = "(dynamo_timed)"
# Autograd gives a forward operator and its backward node the same number.
NUMBERED = ("aten::convolution", "ConvolutionBackward0")
# Ours, around each run of an algorithm (csrc/aten/label.h). One run may serve both backward passes.
RUN_LABEL = re.compile(r"(backward_data )?(forward|backward_data|backward_filter) (\S*)$")


class Links(msgspec.Struct, gc=False):
    correlation: int = NONE  # joins a launch to its kernel
    external: int | None = msgspec.field(name="External id", default=None)
    sequence: int = msgspec.field(name="Sequence number", default=NONE)
    device: int = 0


_LINKS = msgspec.json.Decoder(list[Links | None], strict=False)
_ARGUMENTS = msgspec.json.Decoder(SavedInputs | None, strict=False)
_NO_LINKS = Links()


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
    arguments: list[SavedInputs]
    spans: Spans
    kernels: Kernels
    lost: Floats  # the threads, and the times, of launches whose kernels the profiler did not keep
    graph_launches: int
    trailer: Batch

    def named(self, matches: Iterable[bool]) -> Ints:
        """The places of the spans whose name is marked in `matches`, which follows `names`."""
        return np.flatnonzero(np.fromiter(matches, bool)[self.spans.name])

    def during(self, span: int, threads: Ints | Floats, times: Floats) -> range:
        """The places of what this span's thread did within it, where those columns are in order."""
        thread = self.spans.thread[span]
        low, high = threads.searchsorted((thread, thread + 1)).tolist()
        first, last = times[low:high].searchsorted((self.spans.start[span], self.spans.end[span]))
        return range(low + first, low + last)

    def kernels_of(self, span: int) -> range:
        return self.during(span, self.kernels.thread, self.kernels.launched)


class _Columns:
    def __init__(self) -> None:
        # Each new key gets the next number.
        self.names = defaultdict[str, int](itertools.count().__next__)
        self.arguments = defaultdict[SavedInputs, int](itertools.count().__next__)
        self.threads = defaultdict[object, int](itertools.count().__next__)
        # Each holds its rows end to end. Doubles are exact for every id that the profiler gives.
        #   spans: name, thread, start, end, detail, external id
        #   launches: correlation, thread, start, whether of a kernel
        #   kernels: name, device, start, end, correlation, external id
        self.spans, self.launches, self.kernels = array("d"), array("d"), array("d")
        self.origin: float | None = None
        self.graph_launches = 0

    def add(self, events: list[TraceEvent]) -> None:
        """Works column by column, since a loop over events would take most of the reading time."""
        kinds: dict[tuple[str, ...], list[TraceEvent]] = {
            kind: [] for kind in (OPERATORS, ANNOTATIONS, LAUNCHES, KERNELS)
        }
        lists = {cat: found for kind, found in kinds.items() for cat in kind}
        for event in events:
            if event.ph == "X" and event.ts is not None and event.name:
                if event.cat in lists:
                    lists[event.cat].append(event)
                elif not event.cat and "aten::" in event.name:  # torch.autograd.profiler's
                    kinds[OPERATORS].append(event)
        self._add_spans([*kinds[OPERATORS], *filter(_is_scope, kinds[ANNOTATIONS])])
        self._add_launches(kinds[LAUNCHES])
        self._add_kernels(kinds[KERNELS])

    def _times(self, events: list[TraceEvent]) -> tuple[Floats, Floats]:
        starts = np.array([event.ts for event in events], np.float64)
        if self.origin is None and events:
            self.origin = float(starts[0])
        # Stamps are so large that adding a duration to one would round it.
        starts -= self.origin or 0
        ends = starts + np.maximum([event.dur or 0 for event in events], 0)
        if not np.isfinite(ends).all():
            raise OverflowError("a time is not a finite number")
        return starts, ends

    def _threads(self, events: list[TraceEvent]) -> list[int]:
        return [self.threads[event.pid, event.tid] for event in events]

    def _names(self, events: list[TraceEvent]) -> list[int]:
        return [self.names[event.name] for event in events]

    def _add_spans(self, events: list[TraceEvent]) -> None:
        links = _links(events)
        details = [NONE] * len(events)
        for place, event in enumerate(events):
            if event.name in CALLS:
                details[place] = self.arguments[_ARGUMENTS.decode(event.args) or SavedInputs()]
            elif event.name in NUMBERED:
                details[place] = links[place].sequence
        external = [link.external or NONE for link in links]
        names, threads = self._names(events), self._threads(events)
        _append(self.spans, names, threads, *self._times(events), details, external)

    def _add_launches(self, events: list[TraceEvent]) -> None:
        self.graph_launches += sum("GraphLaunch" in event.name for event in events)
        correlations = [link.correlation for link in _links(events)]
        of_kernels = ["LaunchKernel" in event.name for event in events]
        starts = self._times(events)[0]
        _append(self.launches, correlations, self._threads(events), starts, of_kernels)

    def _add_kernels(self, events: list[TraceEvent]) -> None:
        links = _links(events)
        _append(
            self.kernels,
            self._names(events),
            [link.device for link in links],
            *self._times(events),
            [link.correlation for link in links],
            [link.external or NONE for link in links],
        )


def _links(events: list[TraceEvent]) -> list[Links]:
    found = _LINKS.decode(b"[" + b",".join([event.args for event in events]) + b"]")
    return [links or _NO_LINKS for links in found]


def _append(rows: array[float], *columns: ArrayLike) -> None:
    rows.frombytes(np.array(columns, np.float64).T.tobytes())


def _is_scope(event: TraceEvent) -> bool:
    if event.name.startswith((MODULE, STEP, *COMPILED)) or event.name.endswith(COMPILING):
        return True
    return event.cat == "user_annotation" and bool(RUN_LABEL.search(event.name))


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
    lost = np.flatnonzero(_look_up(thread, spans[:, 1]) == NONE)
    if len(lost):
        operator = _look_up(kernels[lost, 5], spans[:, 5])
        lost, operator = lost[operator != NONE], operator[operator != NONE]
        thread[lost] = spans[operator, 1]
        when[lost] = np.where(seen[lost], when[lost], spans[operator, 2])
    return thread, when


def _lost(kernels: Floats, launches: Floats) -> Floats:
    own = launches[(launches[:, 3] > 0) & (launches[:, 0] != NONE)]
    own = own[_look_up(own[:, 0], kernels[:, 4]) == NONE]
    return own[np.lexsort((own[:, 2], own[:, 1])), 1:3].T.copy()


def timeline_of(batches: Iterable[Batch]) -> Timeline:
    columns, trailer = _Columns(), Batch([])
    for trailer in batches:
        columns.add(trailer.events)
        trailer.events = []
    spans, kernels = _rows(columns.spans, 6), _rows(columns.kernels, 6)
    thread, launched = _launched_by(kernels, _rows(columns.launches, 4), spans)
    lost = _lost(kernels, _rows(columns.launches, 4))
    del columns.launches

    by = np.lexsort((kernels[:, 4], launched, thread))
    name, device = (kernels[by, column].astype(np.int64) for column in (0, 1))
    gpu = Kernels(
        name, device, kernels[by, 2], kernels[by, 3], thread[by].astype(int), launched[by]
    )
    del kernels, columns.kernels
    by = np.lexsort((-spans[:, 3], spans[:, 2], spans[:, 1]))
    name, threads, detail = (spans[by, column].astype(np.int64) for column in (0, 1, 4))
    host = Spans(name, threads, spans[by, 2], spans[by, 3], detail)
    names, arguments = list(columns.names), list(columns.arguments)
    return Timeline(names, arguments, host, gpu, lost, columns.graph_launches, trailer)
