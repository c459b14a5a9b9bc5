"""Holds a job still between two of its steps, for no more than a share of its time."""

from __future__ import annotations

import enum
import sys
import threading
import time
from typing import TYPE_CHECKING

from convscope.native import extension

if TYPE_CHECKING:
    from convscope.native import _C

# No new request is made after this long. One that is under way is waited for.
PAUSE_SECONDS = 1.0
# So a pause is due only once this much time has been earned.
EARNED_SECONDS = 1.5
# Then the job goes on, whatever the tuner is doing. Collectives wait for ten minutes by default.
LONGEST_PAUSE_SECONDS = 40.0
SHORTEST_SLEEP_SECONDS, LONGEST_SLEEP_SECONDS = 0.05, 10.0


class Stopped(Exception):
    """auto() has ended."""


class _PauseState(enum.Enum):
    RUNNING = enum.auto()
    WANTED = enum.auto()
    HELD = enum.auto()


def place_in_group() -> tuple[int, int]:
    """This rank, and how many there are."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


class Pauses:
    """The job's threads come to `_step_begins`. The rest, but for `stop`, is for the tuner's."""

    def __init__(self, share: float) -> None:
        self._share = share
        self.started_at = time.monotonic()
        self.seconds = 0.0  # for which the job has been held
        self._changed = threading.Condition()
        self._state = _PauseState.RUNNING
        self._stopped = False
        self._held_since: float | None = None
        self._step_hook: _C.StepHook | None = None
        self._knows_the_steps = False

    def watch(self) -> None:
        """Following the steps costs the job a little, so it is done only while there is work."""
        with self._changed:
            if self._step_hook is None and not self._stopped:
                self._knows_the_steps = False
                self._step_hook = extension.module.StepHook(self._step_begins)
                self._step_hook.open()

    def is_watching(self) -> bool:
        return self._step_hook is not None

    def look_afresh(self) -> None:
        """In inference a step begins with the first call that was seen, which may never recur."""
        with self._changed:
            if self._step_hook:
                self.rest()
                self.watch()

    def rest(self) -> None:
        with self._changed:
            if self._step_hook:
                self._step_hook.close()
                self._step_hook = None

    def _step_begins(self, start: _C.StepStart) -> None:
        with self._changed:
            if not self._knows_the_steps:  # the hook takes the first call that it sees for a start
                self._knows_the_steps = True
                return
            if self._state == _PauseState.WANTED:
                self._set(_PauseState.HELD)
            arrived_at = time.monotonic()
            try:
                self._changed.wait_for(lambda: not self.is_held(), LONGEST_PAUSE_SECONDS)
            finally:  # also after Ctrl-C
                if self._state == _PauseState.HELD:
                    self._held_since = self._held_since or arrived_at
                    self.end()

    def _set(self, state: _PauseState) -> None:
        self._state = state
        self._changed.notify_all()

    def sleep(self, seconds: float) -> None:
        """Raises Stopped."""
        with self._changed:
            if self._changed.wait_for(lambda: self._stopped, seconds):
                raise Stopped

    def wait_until_due(self, lead_seconds: float = 0) -> None:
        """Or until that long before. Raises Stopped."""
        while True:
            # Each rank's pause holds up all the others. And this thread's own work takes the GIL.
            cost = place_in_group()[1] * (self.seconds + EARNED_SECONDS) + time.thread_time()
            left = self.started_at + cost / self._share - lead_seconds - time.monotonic()
            if left <= 0:
                return
            self.sleep(min(left + SHORTEST_SLEEP_SECONDS, LONGEST_SLEEP_SECONDS))

    def begin(self, timeout: float) -> bool:
        """False if no step began in that time. Raises Stopped."""
        with self._changed:
            self.watch()
            self._state = _PauseState.WANTED
            self._changed.wait_for(lambda: self._stopped or self.is_held(), timeout)
            if not self.is_held():
                self._state = _PauseState.RUNNING
            if self._stopped:
                raise Stopped
            return self.is_held()

    def start_clock(self) -> None:
        """Once the GPU has done what the job had queued, which was no loss to the job."""
        self._held_since = time.monotonic()

    def is_held(self) -> bool:
        return self._state == _PauseState.HELD

    def is_used_up(self) -> bool:
        return time.monotonic() - (self._held_since or 0) > PAUSE_SECONDS

    def calls(self) -> int:
        """Grows with each convolution of the job, on any thread."""
        return step_hook.calls() if (step_hook := self._step_hook) else 0

    def end(self) -> None:
        with self._changed:
            if self._held_since is not None:
                self.seconds += time.monotonic() - self._held_since
            self._held_since = None
            self._set(_PauseState.RUNNING)

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self.end()
            self.rest()
