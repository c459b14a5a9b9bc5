"""The process that saves a program's recording, from what libconvscope.so reports inside it.

It is no child of the program's and has a session of its own, so neither wait() nor a signal for the
job's group meets it. It outlives the program, and so saves even after a crash.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import os
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path
from typing import BinaryIO

import msgspec

from convscope.blocks.applied import coverage_of
from convscope.blocks.recorder import Recorder, Snapshot
from convscope.errors import Error
from convscope.launch import rank_files
from convscope.launch.last_words import STDERR, checks_failure, table_view
from convscope.launch.request import Request
from convscope.launch.saver import COUNTS_SECONDS, NEW_ROWS_SECONDS
from convscope.native import driver, ranks
from convscope.native.stamp import Stamp
from convscope.picks.file import Picks
from convscope.results.recording import Recording
from convscope.rows.check_text import findings
from convscope.values.environment import Environment
from convscope.values.table import paragraph, printable, text_of

POLL_SECONDS = 0.02
RESTS_PER_SAVE = 10  # so that a large recording takes a tenth of a core
CUT_SHORT = (
    "The program ended without running its exit handlers, so its last calls may not be counted."
)


class ProgramReport(msgspec.Struct, frozen=True):
    """As in csrc/library/launched.cpp."""

    is_last: bool
    cudnn: int
    snapshot: Snapshot
    finished: bool
    outside_hook: int
    verdicts_due: int
    coverage: msgspec.Raw
    problems_matched: bool
    overridden: list[str]


class _ReportedRecorder(Recorder):
    """It is never opened: the counts are the program's."""

    def __init__(self, report: ProgramReport, stamp: Stamp, *, check: bool) -> None:
        super().__init__(check=check)
        self._report = report
        self._environment = Environment(
            None, report.cudnn, stamp.torch, stamp.cuda, stamp.convscope
        )
        if self.checks:
            self.checks.unanswered = report.verdicts_due if report.is_last else 0

    def snapshot(self) -> Snapshot:
        return self._report.snapshot

    def take_in_checks(self, *, wait: bool) -> None:
        pass

    def _has_reached_limit(self) -> bool:
        return self._report.finished

    def _outside_hook(self) -> int:
        return self._report.outside_hook


def _birth_of(pid: int) -> str | None:
    """None once it has ended, though nobody may have waited for it yet."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    state, threads, birth = fields[0], int(fields[17]), fields[19]
    return None if state in "ZX" and threads <= 1 else birth


def _say(text: str) -> None:
    if sys.__stderr__ is None:  # it was closed, and its number may be a file of ours by now
        return
    with contextlib.suppress(OSError), open(STDERR, "wb", closefd=False) as stderr:
        stderr.write(f"{text}\n".encode(errors="backslashreplace"))


class ProgramSaver:
    def __init__(self, request: Request, folder: Path, stamp: Stamp, picks: Picks | None) -> None:
        self._request, self._folder, self._stamp, self._picks = request, folder, stamp, picks
        self._program, self._birth = os.getpid(), _birth_of(os.getpid())
        self._rank = ranks.launched_rank()
        self._path = rank_files.path_for(Path(request.output), self._rank)
        self._label = request.label_of(self._path)
        self._said: set[str] = set()

    def _say_once(self, lines: list[str], heading: str = "") -> None:
        if not self._said.issuperset(lines):
            self._said.update(lines)
            _say("\n".join(map(paragraph, filter(None, [heading, *lines]))))

    def _say_findings(self, recording: Recording, *, only_alarms: bool) -> None:
        if self._request.check:
            whose = "" if self._rank is None else f" of rank {self._rank}"
            lines = findings(recording.convolutions, only_alarms=only_alarms)
            self._say_once(lines, f"convscope: from the checks{whose}:")

    def _recording(self, report: ProgramReport) -> Recording:
        if any(b'"device":"cuda' in bytes(row) for row in report.snapshot.convolutions):
            driver.start()
        return _ReportedRecorder(report, self._stamp, check=self._request.check).recording()

    def _save(self, recording: Recording) -> bool:
        # A program that failed at its first line should not wipe out the last recording.
        if not len(recording) and self._path.exists():
            return False
        try:
            recording.save(self._path)
        except (Error, OSError) as error:
            self._say_once([f"convscope: {error}"])
            return False
        return True

    def _follow(self) -> ProgramReport | None:
        """Saves while the program runs, and returns its last report."""
        path, report, seen = self._folder / "report", None, None
        saved, saved_rows, rested_at = None, 0, 0.0
        while True:
            is_running = _birth_of(self._program) == self._birth
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if (now := (status.st_ino, status.st_size, status.st_mtime_ns)) != seen:
                    text, seen = path.read_bytes().decode(errors="replace"), now
                    report = msgspec.json.decode(text.encode(), type=ProgramReport)
            if not is_running or (report and report.is_last):
                return report
            if report and report is not saved and (rows := len(report.snapshot.convolutions)):
                is_news = rows != saved_rows or report.finished or self._request.check
                start = time.monotonic()
                if start > rested_at + (NEW_ROWS_SECONDS if is_news else COUNTS_SECONDS):
                    self._save(recording := self._recording(report))
                    self._say_findings(recording, only_alarms=True)
                    saved, saved_rows = report, rows
                    rested_at = start + RESTS_PER_SAVE * (time.monotonic() - start)
            time.sleep(POLL_SECONDS)

    def _remarks(self, report: ProgramReport) -> list[str]:
        """On what was asked for and had no effect, as blocks make when they close."""
        remarks = [
            f"another library has registered its own kernel for {kernel}. "
            "What it does not hand on is not recorded or forced."
            for kernel in report.overridden
        ]
        if not report.problems_matched:
            remarks.append("no convolution in the program matched those of --problems.")
        if self._picks is not None:
            applied = coverage_of(bytes(report.coverage), self._picks, report.cudnn)
            if applied.is_low:
                remarks.append(applied.complaint())
            elif applied.share and not self._rank:
                remarks.append(str(applied))
        return remarks

    def _end(self, report: ProgramReport) -> str | None:
        """Returns why the program should fail."""
        recording = self._recording(report)
        if not report.is_last and not report.finished:
            recording = dataclasses.replace(recording, notes=[*recording.notes, CUT_SHORT])
        is_saved, remarks = self._save(recording), self._remarks(report)
        if self._request.quiet or self._rank:
            self._say_findings(recording, only_alarms=False)
        else:
            _say(text_of(recording, table_view(self._label)))
        if not len(recording):
            remarks.insert(0, "this process ran no convolution, and its children are not recorded.")
        elif is_saved:
            remarks.insert(0, f"saved {len(recording)} rows to {self._label}")
        for remark in remarks:
            _say(printable(f"convscope: {remark}"))
        return checks_failure([recording]) if self._request.fail_on_wrong else None

    def serve(self, answer: BinaryIO) -> None:
        try:
            report = self._follow()
            if report is None:
                _say("convscope: nothing was recorded, since its library did not start.")
            elif failure := self._end(report):
                answer.write(f"{failure}\n".encode())
        except Exception as error:
            _say(printable(f"convscope: the recording cannot be saved: {error}"))
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)


def _let_go_of_descriptors(kept: int) -> None:
    """Whoever reads the program's pipes and sockets must see them close when it closes them."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {STDERR, kept, nothing}:
        os.dup2(nothing, number)


def leave_saver_behind(request: Request, folder: Path, stamp: Stamp, picks: Picks | None) -> None:
    """For the program that this process is about to become."""
    saver = ProgramSaver(request, folder, stamp, picks)
    with open(folder / "answer", "wb", buffering=0) as answer:
        fcntl.flock(answer, fcntl.LOCK_EX)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the threads that BLAS has idle
            if child := os.fork():
                with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
                    os.waitpid(child, 0)
                return
        try:
            os.setsid()
            # A job's manager may signal each of its processes. This one ends with the program.
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
                signal.signal(number, signal.SIG_IGN)
            if not os.fork():
                if not request.output.startswith(("/dev/", "/proc/")):
                    _let_go_of_descriptors(answer.fileno())
                saver.serve(answer)
        finally:
            os._exit(0)
