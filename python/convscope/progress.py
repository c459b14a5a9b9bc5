"""A progress bar for long work. It goes to stderr, and only to a terminal or a notebook."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_showing = False


def progress(items: Sequence[T], description: str) -> Iterator[T]:
    """Only the outermost loop gets a bar."""
    global _showing
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if _showing or not watched or len(items) < 2:
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    _showing = True
    try:
        with Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ) as bar:
            yield from bar.track(items, description=description)
    finally:
        _showing = False
