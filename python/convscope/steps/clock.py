"""The wall time of a job's steps, taken without making the host wait for the GPU.

A timed step runs from one first convolution to the next, and so holds one of everything that the
job does. Where a model runs its first layer several times, the job's step is a cycle of them.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

# The warm-up and the trace each wait this many steps for a job to repeat itself.
LONGEST_CYCLE = 12
RECENT_STEPS = 128  # in which a cycle is looked for
MANY_ROWS = 2000  # a recording may be full, and then a new problem makes no row
FAMILIAR = 0  # the kind of a step that only puts known problems in a new order


class Timestamp:
    """A moment on the host, and the moment at which the GPU has done all that came before it."""

    is_on_side_stream = False

    def __init__(self, gpu: int | None) -> None:
        self.gpu, self.host_seconds = gpu, time.perf_counter()
        if gpu is not None:
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record(stream := torch.cuda.current_stream(gpu))
            self.is_on_side_stream = stream != torch.cuda.default_stream(gpu)

    def microseconds_since(self, earlier: Timestamp) -> float:
        if self.gpu is None or self.gpu != earlier.gpu:
            return 1e6 * (self.host_seconds - earlier.host_seconds)
        earlier._event.synchronize()
        self._event.synchronize()
        return 1e3 * float(earlier._event.elapsed_time(self._event))


class Role(enum.Enum):
    """What convscope was doing during a step."""

    EARLY = enum.auto()  # nothing, and the profiler has not yet run
    TRACED = enum.auto()
    LATE = enum.auto()  # nothing, but the profiler can leave the host slower
    CHANGED = enum.auto()  # a change under test was on
    SETTLING = enum.auto()  # it follows a pause or a switch of ours


@dataclass(frozen=True)
class TimedStep:
    """`layers` is a digest of its calls. Steps of one `kind` also have the same sizes.

    Both are None if the job ended within it. One that `is_new` had plans to build or to tune.
    """

    start: Timestamp
    end: Timestamp
    role: Role
    layers: int | None
    kind: int | None
    is_new: bool

    @property
    def is_whole(self) -> bool:
        return self.layers is not None

    @property
    def wall_us(self) -> float:
        """Waits for the GPU to finish it."""
        return self.end.microseconds_since(self.start)

    @property
    def host_seconds(self) -> float:
        return self.end.host_seconds - self.start.host_seconds


def period_of(items: Sequence[Hashable]) -> int | None:
    """The length of the shortest run that, repeated at least twice, gives them all."""
    lengths = range(1, len(items) // 2 + 1)
    return next((length for length in lengths if items[length:] == items[:-length]), None)


class StepClock:
    """What happens between `end_step` and `begin_step` is convscope's work, and belongs to no step.

    `rows` counts the recording's rows, which tells whether a step met a new problem.
    """

    def __init__(self, rows: Callable[[], int]) -> None:
        self.steps: list[TimedStep] = []
        self.gpu: int | None = None
        self.role = Role.EARLY  # of the step that begins next
        self.is_recorded = True
        self.has_graphs = False  # the job has captured convolutions in one
        self._rows, self._rows_before = rows, 0
        self._start: Timestamp | None = None
        self._kinds: dict[int, int] = {}  # by the digest of a step's sizes
        self._met: set[tuple[int, bool]] = set()  # a change has its own plans to build

    def begin_step(self) -> None:
        self._rows_before = self._rows()
        self._start = Timestamp(self.gpu)

    def end_step(self, *, layers: int | None = None, sizes: int | None = None) -> None:
        start, self._start = self._start, None
        if start is None:
            return
        end, kind, is_new = Timestamp(self.gpu), None, self._rows() > self._rows_before
        if sizes is not None:
            brings_problems = is_new if self.is_recorded else (FAMILIAR, False) not in self._met
            brings_problems |= self._rows_before > MANY_ROWS
            kind = self._kinds.setdefault(sizes, sizes if brings_problems else FAMILIAR)
            meeting = kind, self.role == Role.CHANGED
            is_new |= kind != FAMILIAR and meeting not in self._met
            self._met.add(meeting)
        self.steps.append(TimedStep(start, end, self.role, layers, kind, is_new))

    def period(self) -> int | None:
        """How many timed steps make a cycle. The first is left out, since it may set things up."""
        recent = self.steps[max(len(self.steps) - RECENT_STEPS, 1) :]
        return period_of([step.layers for step in recent if step.is_whole])

    def host_seconds(self, first: int) -> float:
        """Of the steps from this one on."""
        return sum(step.host_seconds for step in self.steps[first:])
