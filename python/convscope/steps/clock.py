"""The wall time of a job's steps, taken without making the host wait for the GPU.

A lap runs from one step's first convolution to the next one's, and so holds one of everything that
a step does. Where a model runs its first layer several times a step, a step is a cycle of laps.
"""

from __future__ import annotations

import enum
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

# The warm-up and the trace each wait this many laps for a job to repeat itself.
LONGEST_CYCLE = 12
RECENT_LAPS = 128  # in which a cycle is looked for
MANY_ROWS = 2000  # a recording may be full, and then a new problem makes no row
FAMILIAR = 0  # the kind of a lap that only puts known problems in a new order


class Mark:
    """A moment on the host, and the moment at which the GPU has done all that came before it."""

    def __init__(self, gpu: int | None) -> None:
        self.gpu, self.host_seconds = gpu, time.perf_counter()
        if gpu is not None:
            self._event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
            self._event.record(torch.cuda.current_stream(gpu))

    def microseconds_since(self, earlier: Mark) -> float:
        if self.gpu is None or self.gpu != earlier.gpu:
            return 1e6 * (self.host_seconds - earlier.host_seconds)
        earlier._event.synchronize()
        self._event.synchronize()
        return 1e3 * float(earlier._event.elapsed_time(self._event))


class Role(enum.Enum):
    """What convscope was doing during a lap."""

    EARLY = enum.auto()  # nothing, and the profiler has not yet run
    TRACED = enum.auto()
    LATE = enum.auto()  # nothing, but the profiler can leave the host slower
    CHANGED = enum.auto()  # a change under test was on
    SETTLING = enum.auto()  # it follows a pause or a switch of ours


@dataclass(frozen=True)
class Lap:
    """`layers` is a digest of its calls. Laps of one `kind` also have the same sizes.

    Both are None if the job ended within it. One that `is_new` had plans to build or to tune.
    """

    start: Mark
    end: Mark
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
    """What happens between `end_lap` and `begin_lap` is convscope's work, and belongs to no lap.

    `rows` counts the recording's rows, which tells whether a lap met a new problem.
    """

    def __init__(self, rows: Callable[[], int]) -> None:
        self.laps: list[Lap] = []
        self.gpu: int | None = None
        self.role = Role.EARLY  # of the lap that begins next
        self.is_recorded = True
        self._rows, self._rows_before = rows, 0
        self._start: Mark | None = None
        self._kinds: dict[int, int] = {}  # by the digest of a lap's sizes
        self._met: set[tuple[int, bool]] = set()  # a change has its own plans to build

    def begin_lap(self) -> None:
        self._rows_before = self._rows()
        self._start = Mark(self.gpu)

    def end_lap(self, *, layers: int | None = None, sizes: int | None = None) -> None:
        start, self._start = self._start, None
        if start is None:
            return
        end, kind, is_new = Mark(self.gpu), None, self._rows() > self._rows_before
        if sizes is not None:
            brings_problems = is_new if self.is_recorded else (FAMILIAR, False) not in self._met
            brings_problems |= self._rows_before > MANY_ROWS
            kind = self._kinds.setdefault(sizes, sizes if brings_problems else FAMILIAR)
            meeting = kind, self.role == Role.CHANGED
            is_new |= kind != FAMILIAR and meeting not in self._met
            self._met.add(meeting)
        self.laps.append(Lap(start, end, self.role, layers, kind, is_new))

    def period(self) -> int | None:
        """How many laps make a step. The first lap is left out, since it may set things up."""
        recent = self.laps[max(len(self.laps) - RECENT_LAPS, 1) :]
        return period_of([lap.layers for lap in recent if lap.is_whole])

    def host_seconds(self, first_lap: int) -> float:
        """Of the laps from this one on."""
        return sum(lap.host_seconds for lap in self.laps[first_lap:])
