"""Keeps a running job's recording on disk: periodically, at its limit, at exit and on SIGTERM."""

from __future__ import annotations

import os
import select
import sys
import threading
import time
from pathlib import Path

from convscope.errors import Error
from convscope.live.recorder import Recorder
from convscope.native import extension
from convscope.values.recording import Recording

POLL_SECONDS = 1.0  # new rows are saved this soon
SAVE_SECONDS = 15.0  # call counts, this soon
# Saving holds the GIL, so a large recording is saved less often.
LARGEST_TIME_FRACTION = 0.01


class Saver:
    def __init__(self, recorder: Recorder, path: Path) -> None:
        self._recorder = recorder
        self._path = path.absolute()  # the script may change folder
        self._lock = threading.Lock()
        self._final: Recording | None = None
        self._last_complaint = ""
        self.saved = False

    def start(self) -> None:
        wakeup, signalled = os.pipe()
        extension.load().defer_sigterm(signalled)
        threading.Thread(target=self._watch, args=(wakeup,), name="convscope", daemon=True).start()

    def _write(self, recording: Recording) -> None:
        try:
            recording.save(self._path)
            self.saved = True
        except Error as error:  # a full disk must not stop the job
            self.saved = False
            if str(error) != self._last_complaint:
                print(f"convscope: {error}", file=sys.stderr)
            self._last_complaint = str(error)

    def finish(self) -> Recording:
        """Ends the recording and saves it. May be called again."""
        with self._lock:
            if self._final is None:
                self._recorder.native.close()
                self._final = self._recorder.recording()
                # A script that failed at its first line should not wipe out the last recording.
                if self._final.convolutions or not self._path.exists():
                    self._write(self._final)
            return self._final

    def _watch(self, wakeup: int) -> None:
        native = self._recorder.native
        rows, saved_at, rest_until = 0, time.monotonic(), 0.0
        poller = select.poll()
        poller.register(wakeup, select.POLLIN)
        while not (events := poller.poll(1000 * POLL_SECONDS)):
            now = time.monotonic()
            if native.finished():
                self.finish()
            elif now > rest_until and (
                native.row_count() > rows or (rows and now - saved_at > SAVE_SECONDS)
            ):
                rows, saved_at, used = native.row_count(), now, time.thread_time()
                with self._lock:
                    if self._final is None:
                        self._write(self._recorder.recording())
                rest_until = now + (time.thread_time() - used) / LARGEST_TIME_FRACTION
        if events[0][1] & select.POLLIN:  # and not a script that closed all its descriptors
            try:
                self.finish()
            finally:
                extension.load().die_of_sigterm()
