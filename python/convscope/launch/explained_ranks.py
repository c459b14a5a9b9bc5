"""How ranks that a script starts tell `explain` that their timing is over.

If they simply left, the script would take their work for done: it might wait for their results for
ever, or save an untrained model. So they stand still, and `explain` ends the script first. Each
has a mark in the folder of `explain`, and leaves once that is gone.
"""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

POLL_SECONDS = 0.05
RUNNING, OVER = ".running", ".over"


class RankMarker:
    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{os.getpid()}{RUNNING}"

    def put(self) -> None:
        with contextlib.suppress(OSError):
            self._path.touch()

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)

    def stand_still(self) -> None:
        over = self._path.with_suffix(OVER)
        with contextlib.suppress(OSError):
            self._path.rename(over)
        # A killed `explain` leaves its folder behind, but its script ends and leaves us orphans.
        parent = os.getppid()
        while over.exists() and os.getppid() == parent:
            time.sleep(POLL_SECONDS)


def marks_in(folder: Path) -> set[str]:
    return {path.suffix for path in folder.iterdir()} & {RUNNING, OVER}


def marked_processes(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.iterdir() if path.suffix in (RUNNING, OVER)]
