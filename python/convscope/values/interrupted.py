"""Ctrl-C during long work."""

from __future__ import annotations

from convscope.values.table import Result


class Interrupted(KeyboardInterrupt):
    """`finished` is the result for the part that was done. The command line prints it."""

    def __init__(self, finished: Result) -> None:
        super().__init__()
        self.finished = finished
