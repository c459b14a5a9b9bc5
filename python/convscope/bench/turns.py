"""Two commands that time on one GPU would spoil each other's figures, so they take turns.

A lock is a name in Linux's abstract socket space. Unlike a file, that is the same for every user
and every TMPDIR, and it is gone as soon as its holder is.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import socket
import time
import weakref
from collections.abc import Iterator

from convscope.bench.protocol import OutOfTime
from convscope.native.neighbours import BUSY, watch_on
from convscope.progress import say

POLL_SECONDS = 0.02
SECONDS_BETWEEN_NOTICES = 60.0

_told_at = -math.inf
_locks: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go() -> None:
    """A forked child, such as a data loader's, would keep the names for as long as it lives."""
    for lock in list(_locks):
        lock.close()


os.register_at_fork(after_in_child=_let_go)


def _hold(name: str, deadline: float) -> socket.socket:
    global _told_at
    lock = socket.socket(socket.AF_UNIX)
    _locks.add(lock)
    try:
        while True:
            try:
                lock.bind(f"\0convscope-{name}")
                return lock
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            if time.monotonic() > deadline:
                raise OutOfTime
            if time.monotonic() > _told_at + SECONDS_BETWEEN_NOTICES:
                _told_at = time.monotonic()
                say("another convscope process is timing on this device; taking turns with it")
            time.sleep(POLL_SECONDS)
    except BaseException:
        lock.close()
        raise


@contextlib.contextmanager
def turn_on(device_uuid: str, deadline: float = math.inf) -> Iterator[None]:
    """Raises OutOfTime if the turn has not come by `deadline`, on time.monotonic."""
    # Whoever waits holds the queue, so the one who has just had a turn cannot take the next too.
    with _hold(f"queue-{device_uuid}", deadline):
        device = _hold(device_uuid, deadline)
    with device:
        yield


@contextlib.contextmanager
def watched_turn(device_uuid: str, troubles: list[str]) -> Iterator[None]:
    """A turn on the device. BUSY joins `troubles` if it is so at the start, or at the end."""

    def look() -> None:
        if watch_on(device_uuid).is_busy() and BUSY not in troubles:
            troubles.append(BUSY)

    with turn_on(device_uuid):
        look()
        yield
        look()
