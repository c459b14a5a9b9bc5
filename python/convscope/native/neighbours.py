"""Notices other work on the GPU, which can double a time and change a winner.

Process ids cannot tell whose work it is: in a container NVML gives the host's, or hides the
processes, and most that it lists are idle. So we look while our own worker, or the job that is
timed, stands still. Whatever keeps the GPU busy then is someone else's, be it another thread of
this very job.
"""

from __future__ import annotations

import functools
import math
import os
import time

from convscope.native import driver
from convscope.progress import say

IGNORING_VARIABLE = "CONVSCOPE_IGNORE_BUSY_GPU"
BUSY = "other work was running on the GPU"
BUSY_NOTE = f"These times are unsound, since {BUSY}."

# A desktop's display takes a few percent, in slices too short to move a median.
MOST_PERCENT_WHEN_QUIET = 10
# NVML's period is up to a second, and two may pass before one holds none of our own kernels.
LONGEST_LOOK_SECONDS, POLL_SECONDS = 2.2, 0.02
# Which keeps looking to a twentieth of the time.
REST_FOR_EACH_SECOND = 20


class Watch:
    def __init__(self, device_uuid: str) -> None:
        self._uuid = device_uuid
        self._can_see = device_uuid != "cpu"
        self._due_at = -math.inf
        self._was_busy = False

    def is_on(self) -> bool:
        return self._can_see and os.environ.get(IGNORING_VARIABLE, "") in ("", "0")

    def is_due(self) -> bool:
        return not self.is_on() or time.monotonic() >= self._due_at

    def _stays_busy(self, until: float) -> bool:
        try:
            while driver.busy_percent(self._uuid) > MOST_PERCENT_WHEN_QUIET:
                if time.monotonic() > until:
                    return True
                time.sleep(POLL_SECONDS)
        except driver.Unanswered as reason:  # as for a MIG slice
            self._can_see = False
            say(f"cannot tell whether other work is running on this GPU: {reason}")
        return False

    def is_busy(self, *, afresh: bool = False) -> bool:
        """For one that is idle meanwhile. Until a look is due, this is the last one's answer."""
        if not self.is_on():
            return False
        if afresh or self.is_due():
            began = time.monotonic()
            busy = self._stays_busy(began + LONGEST_LOOK_SECONDS)
            if busy and not self._was_busy:
                say("other work is running on this GPU, so times taken now are unsound")
            now = time.monotonic()
            self._was_busy, self._due_at = busy, now + REST_FOR_EACH_SECOND * (now - began)
        return self._was_busy


watch_on = functools.cache(Watch)  # by the device's UUID
