"""The checks of a running job: waiting for their verdicts, and saving the first wrong call."""

from __future__ import annotations

import shlex
import threading
import time
from collections.abc import Callable
from pathlib import Path

from convscope.blocks.fault_folder import checked_folder, save_fault
from convscope.native import extension
from convscope.rows.fault import MOST_TENSOR_BYTES
from convscope.rows.row import Convolution
from convscope.values import files
from convscope.values.environment import Environment
from convscope.values.words import Verdict

POLL_SECONDS = 0.001
# A GPU that gives no verdict for this long has hung or failed.
PATIENCE_SECONDS = 10.0


class Checks:
    def __init__(self, fault_folder: files.PathLike | None) -> None:
        self._folder = None if fault_folder is None else checked_folder(fault_folder)
        self.native = extension.module.Checker(
            evidence_bytes=MOST_TENSOR_BYTES if self._folder else None
        )
        self._saving = threading.RLock()  # so that the process does not end in the middle of it
        self.unanswered = 0  # calls whose verdict is no longer waited for
        self._fault_notes: list[str] = []

    def wait(self) -> None:
        """Until the GPU has given the verdicts that are due now, or SIGTERM comes."""
        left = self.native.collect()
        # Other threads may go on convolving, so this ends when the count stops falling.
        deadline = time.monotonic() + (PATIENCE_SECONDS if left != self.unanswered else 0)
        while left and time.monotonic() < deadline and not extension.module.sigterm_pending():
            time.sleep(POLL_SECONDS)
            if (now := self.native.collect()) > left:
                return
            if now < left:
                left, deadline = now, time.monotonic() + PATIENCE_SECONDS
        self.unanswered = left

    def notes(self) -> list[str]:
        notes = list(self._fault_notes)
        if self.unanswered:
            notes.append(f"The GPU gave no verdict on the last {self.unanswered} calls.")
        return notes

    def save_fault(self, row_at: Callable[[int], tuple[Convolution, Environment]]) -> None:
        """Once, as soon as there is one. What came of it goes into the notes."""
        place = self.native.evidence_row()
        with self._saving:
            if not self._folder or place is None or self._fault_notes:
                return
            row, environment = row_at(place)
            if row.check and row.check.verdict == Verdict.WRONG:  # or its verdict is still queued
                self._fault_notes = self._save(self._folder, row, environment)

    def _save(self, folder: Path, row: Convolution, environment: Environment) -> list[str]:
        try:
            tensors = self.native.evidence_tensors()
            saved = save_fault(folder, row, tensors, environment)
        except (OSError, MemoryError) as error:
            why = error.strerror if isinstance(error, OSError) else "out of memory"
            return [f"The first wrong call could not be saved in {folder}: {why}."]
        script = f"{saved} has reproduce.py, for a bug report on the first wrong call."
        if not tensors:
            return [
                f"{script} Its tensors are not saved: they are over 2 GiB, or memory was short."
            ]
        replay = shlex.join(["convscope", "find", str(saved)])
        return [f"{script} This replays its tensors on every algorithm:", f"  {replay}"]
