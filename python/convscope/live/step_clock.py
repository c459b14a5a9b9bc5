"""The wall time of a job's steps, taken without making the host wait for the GPU.

A lap runs from one step's first convolution to the next one's, and so holds one of everything that
a step does. Where a model runs its first layer several times a step, a step is a cycle of laps.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

# The warm-up and the trace each wait this many laps for a job to repeat itself.
LONGEST_CYCLE = 12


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


@dataclass(frozen=True)
class Lap:
    """`layers` and `sizes` are digests of its calls, and None if the job ended within it."""

    start: Mark
    end: Mark
    layers: int | None
    sizes: int | None

    @property
    def is_whole(self) -> bool:
        return self.layers is not None

    @property
    def wall_us(self) -> float:
        """Waits for the GPU to finish it."""
        return self.end.microseconds_since(self.start)


def period_of(items: Sequence[Hashable]) -> int | None:
    """The length of the shortest run that, repeated at least twice, gives them all."""
    lengths = range(1, len(items) // 2 + 1)
    return next((length for length in lengths if items[length:] == items[:-length]), None)


class StepClock:
    """What happens between `end_lap` and `begin_lap` is convscope's work, and belongs to no lap."""

    def __init__(self) -> None:
        self.laps: list[Lap] = []
        self.gpu: int | None = None
        self._start: Mark | None = None

    def begin_lap(self) -> None:
        self._start = Mark(self.gpu)

    def end_lap(self, *, layers: int | None = None, sizes: int | None = None) -> None:
        if self._start:
            self.laps.append(Lap(self._start, Mark(self.gpu), layers, sizes))
        self._start = None

    def period(self) -> int | None:
        """How many laps make a step. The first lap is left out, since it may set things up."""
        return period_of([lap.layers for lap in self.laps[1:] if lap.is_whole])

    def host_seconds(self, first_lap: int) -> float:
        """Of the laps from this one on."""
        return sum(lap.end.host_seconds - lap.start.host_seconds for lap in self.laps[first_lap:])
