"""Keeps a running job's recording on disk: periodically, at its limit, at exit and on SIGTERM."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from convscope.blocks.recorder import UNTIMED, Recorder
from convscope.errors import InputError
from convscope.launch import rank_files
from convscope.launch.recording_text import RecordingText
from convscope.native import extension
from convscope.values import files

POLL_SECONDS = 0.1  # SIGTERM is noticed this soon
NEW_ROWS_SECONDS = 0.75  # the least rest between two saves
COUNTS_SECONDS = 15.0
# A watchdog that calls os._exit must get its way, even if a save is stuck on a dead disk.
LONGEST_WAIT_SECONDS = 20.0


def _identity(path: Path) -> tuple[int, int, int] | None:
    """Changes when someone writes or replaces the file."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _put_privately(path: Path, data: bytes) -> None:
    """Through no descriptor that the script could close and reuse."""
    extension.module.write_privately(path=os.fsencode(path), data=data)


class Saver:
    """No method raises: a full disk must not stop the job."""

    def __init__(
        self,
        recorder: Recorder,
        output: Path,
        *,
        rank: int | None,
        launched_at: float,
        own_imports: contextlib.AbstractContextManager[None],
        say: Callable[[str], None],
    ) -> None:
        self._recorder, self._own_imports, self._say = recorder, own_imports, say
        self._output, self._launched_at = output, launched_at
        self._text = RecordingText(recorder)
        # Reentrant, since a signal handler may call os._exit in the middle of the last save.
        self._lock = threading.RLock()
        self._finished = False
        self._last_complaint = ""
        self.saved_rows: int | None = None  # None unless the last save succeeded
        self.is_rank = False  # for certain: a launcher may have a rank's variables too
        self._aim_at(rank)

    def _aim_at(self, rank: int | None) -> None:
        self._rank, self.path = rank, rank_files.path_for(self._output, rank)
        self._has_written = False
        self._checked = None
        # Now, so that the saver's thread need not open `own_imports`. It does the complaining.
        with contextlib.suppress(InputError, OSError), self._own_imports:
            found = _identity(self.path)
            files.check_replaceable(self.path, "recording")
            self._checked = found

    def become(self, rank: int) -> None:
        """What was saved under another name moves to this rank's."""
        self.is_rank = True
        if rank == self._rank or not self._lock.acquire(timeout=LONGEST_WAIT_SECONDS):
            return
        try:
            old, ours = self.path, self._checked if self._has_written else None
            self._aim_at(rank)
            if ours:
                finished, self._finished = self._finished, False
                self._save(last=finished)
                with contextlib.suppress(OSError):
                    if self._has_written and old != self.path and _identity(old) == ours:
                        old.resolve().unlink()  # a link to it is the user's
        finally:
            self._lock.release()

    def start(self, on_fault: Callable[[], None]) -> None:
        """`on_fault` runs on the saver's thread, once a new verdict other than ok is saved."""
        extension.module.defer_sigterm()
        # Not a threading.Thread, which a script that joins all its threads would wait for.
        _thread.start_new_thread(self._watch, (on_fault,))

    def save(self) -> None:
        self._save(last=False)
        if extension.module.sigterm_pending():
            extension.module.release_sigterm()

    def others_files(self) -> list[Path]:
        """What other ranks of this launch have saved."""
        found = rank_files.written(self._output, self._launched_at).values()
        return [path for path in found if not (self._has_written and path == self.path)]

    def _has_news(self) -> bool:
        if self._recorder.native.row_count():
            return True
        # A script that failed at its first line should not wipe out the last recording, and one
        # that only starts ranks has none of its own.
        return not self.path.exists() and (self.is_rank or not self.others_files())

    def finish(self) -> None:
        """Ends the recording and saves it, and lets SIGTERM through. May be called again."""
        self._recorder.native.close()
        self._save(last=True)
        extension.module.release_sigterm()

    def _save(self, *, last: bool) -> None:
        if not self._lock.acquire(timeout=LONGEST_WAIT_SECONDS):
            self._complain(f"Cannot write {self.path}: an earlier write has not returned.")
            return
        try:
            if not self._finished and self._has_news():
                if not self._has_written:
                    self.path = rank_files.unused_path(self._output, self._rank, self._launched_at)
                self._recorder.take_in_checks(wait=last)
                data, rows = self._text.render()
                files.write(self.path, data, "recording", guard=self._guard, put=_put_privately)
                self._checked = _identity(self.path)
                self.saved_rows, self._has_written = rows, True
        except OSError as error:
            self._complain(f"Cannot write {self.path}: {error.strerror}.")
        except Exception as error:
            self._complain(str(error))
        finally:
            self._finished |= last
            self._lock.release()

    def _complain(self, text: str) -> None:
        self.saved_rows = None
        if text != self._last_complaint:
            self._say(f"convscope: {text}")
        self._last_complaint = text

    def _guard(self) -> None:
        if _identity(self.path) not in (None, self._checked):
            with self._own_imports:
                files.check_replaceable(self.path, "recording")

    def _watch(self, on_fault: Callable[[], None]) -> None:
        # Signals are for the script's threads, one of which may be in sigwait.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        recorder, saved, saved_at = self._recorder, (0, UNTIMED.step, 0), -COUNTS_SECONDS
        while not self._finished:
            if extension.module.sigterm_pending() or recorder.is_finished():
                self.finish()
                return
            extension.module.defer_sigterm()  # again, if the script has put the default back
            faults, rows = recorder.faults(), recorder.native.row_count()
            now = rows, recorder.times().step, faults
            due = COUNTS_SECONDS if now == saved else NEW_ROWS_SECONDS
            if rows and time.monotonic() - saved_at > due:
                self._save(last=False)
                if faults != saved[-1]:
                    on_fault()
                saved, saved_at = now, time.monotonic()
            time.sleep(POLL_SECONDS)
