"""Lets one process compile while the others wait, on file systems whose locks cannot be trusted.

In a shared home a lock may hold on one node only, outlive its holder, or not exist. So it only
spares work: builds that overlap do each other no harm.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from convscope.progress import say

BEAT_SECONDS = 1.0
SILENT_SECONDS = 30.0  # after which a holder counts as dead
LONGEST_WAIT_SECONDS = 1200.0  # for one that lives, but whose compiler is stuck


@contextlib.contextmanager
def _beating(pulse: Path) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                pulse.write_text(str(time.time_ns()))

    thread = threading.Thread(target=beat, name="convscope build", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _read(pulse: Path) -> bytes:
    """The content, since nodes' clocks differ and NFS caches a file's times."""
    try:
        return pulse.read_bytes()
    except OSError:
        return b""


def _holder_is_lost(lock: filelock.BaseFileLock, pulse: Path, binary: Path) -> bool:
    """Otherwise it returns once the lock is ours or the binary is there."""
    start = last_beat = time.monotonic()
    heard = _read(pulse)
    for attempt in itertools.count():
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(timeout=BEAT_SECONDS if attempt else 0)
        if lock.is_locked or binary.exists():
            return False
        if not attempt:
            say("waiting for another process to finish compiling")
        now = time.monotonic()
        if (beat := _read(pulse)) != heard:
            heard, last_beat = beat, now
        if now - last_beat > SILENT_SECONDS or now - start > LONGEST_WAIT_SECONDS:
            break
    return True


@contextlib.contextmanager
def turn_to_build(binary: Path) -> Iterator[None]:
    """The binary may have appeared by the time the block starts."""
    # Nobody breaks a lost holder's lock. All who waited go on to the next, so one of them builds.
    for number in itertools.count():
        lock = filelock.FileLock(binary.with_name(f"{binary.name}.{number}.lock"))
        pulse = binary.with_name(f"{binary.name}.{number}.pulse")
        try:
            if not _holder_is_lost(lock, pulse, binary):
                break
        except (OSError, NotImplementedError) as error:
            say(f"going on without a lock, which {binary.parent} does not give: {error}")
            break
        say("the process that was compiling has stopped responding; going on without it")
    try:
        with _beating(pulse):
            yield
    finally:
        lock.release()
