"""Progress of long work, on stderr: a bar on a terminal or in a notebook, and elsewhere a line."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 10.0

_showing = False


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # a job may have closed stderr
        print(f"convscope: {message}", file=sys.stderr, flush=True)


def _with_bar(items: Sequence[T], description: str) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        yield from bar.track(items, description=description)


def _with_lines(items: Sequence[T], description: str) -> Iterator[T]:
    """From a thread, since one item can take minutes. The gaps grow, to keep a log short."""
    over, start, done = threading.Event(), time.monotonic(), 0

    def report() -> None:
        while not over.wait(SECONDS_BETWEEN_LINES + (time.monotonic() - start) / 10):
            say(f"{description}: {done} of {len(items)} after {time.monotonic() - start:.0f} s")

    threading.Thread(target=report, name="convscope progress", daemon=True).start()
    try:
        for item in items:
            yield item
            done += 1
    finally:
        over.set()


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    """Only the outermost loop is shown. A bar leaves that to the next, if it has just one item."""
    global _showing
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if _showing or (watched and len(items) < 2):
        yield from items
        return
    _showing = True
    try:
        yield from (_with_bar if watched else _with_lines)(items, description)
    finally:
        _showing = False
