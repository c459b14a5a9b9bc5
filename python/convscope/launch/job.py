"""convscope inside a launched script, from its import of torch to its end."""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from convscope.blocks.recorder import Recorder
from convscope.errors import Error, InputError
from convscope.launch import rank_files
from convscope.launch.last_words import checks_failure, table_view
from convscope.launch.request import Request, open_rules
from convscope.launch.saver import Saver
from convscope.native import extension, ranks

# Now and not at exit, where making its classes would wipe Python's memory of a Ctrl-C, and with it
# the exit status.
from convscope.results import recording_table  # noqa: F401
from convscope.results.recording import Recording
from convscope.rows.check_text import findings
from convscope.values.layer_names import plain_pattern
from convscope.values.table import paragraph, printable, text_of

if TYPE_CHECKING:
    from convscope.steps.timer import Schedule


class LaunchedJob:
    """Making one opens the blocks. `startup/sitecustomize.py` does that, and calls the methods.

    `own_imports` must be open around anything that may import. `say` writes a line to stderr.
    `child_rank` is for a rank that the script has started, and None in the script itself.
    """

    def __init__(
        self,
        request: Request,
        *,
        own_imports: contextlib.AbstractContextManager[None],
        say: Callable[[str], None],
        child_rank: int | None,
    ) -> None:
        self._is_child = child_rank is not None
        self._has_joined = False
        if child_rank is not None:
            ranks.adopt(child_rank)
        self._request, self._own_imports, self._say = request, own_imports, say
        self._ended = threading.Lock()
        self._announced_rows = 0
        self._blocks = contextlib.ExitStack()
        self._recorder = Recorder(
            follow=request.follow,
            steps=request.steps,
            seconds=request.seconds,
            nvtx=request.nvtx,
            check=request.check,
            save_fault=request.save_fault,
        )
        with self._warnings_said():
            self._applied = open_rules(request, self._blocks)
        self._auto = contextlib.ExitStack()
        if request.auto_share is not None:
            from convscope.tuning.auto.block import start

            self._auto.enter_context(
                start(request.auto_share, lambda text: say(f"convscope: {text}"))
            )
        self._saver = Saver(
            self._recorder,
            Path(request.output),
            rank=ranks.launched_rank(),
            launched_at=request.launched_at,
            own_imports=own_imports,
            say=say,
        )
        self._saver.is_rank = self._is_child
        self._recorder.open(self._schedule() if request.timed else None)
        self._findings_said: set[str] = set()
        self._saver.start(lambda: self._say_findings(only_alarms=True))

    def _schedule(self) -> Schedule:
        from convscope.steps.timer import Schedule

        return Schedule(warmup=self._request.warmup, last_step=self._request.steps)

    @contextlib.contextmanager
    def _warnings_said(self, *, unless: bool = False) -> Iterator[None]:
        """The script's filters must neither hide that a rule is not kept, nor make it an error."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "convscope")
            yield
        for warning in [] if unless else caught:
            self._say(printable(str(warning.message)))

    def _say_findings(self, *, only_alarms: bool) -> None:
        """Those of the checks that have not been said yet."""
        if not (checks := self._recorder.checks):
            return
        lines = findings(self._recorder.recording().convolutions, only_alarms=only_alarms)
        lines += checks.notes()
        if not self._findings_said.issuperset(lines):
            self._findings_said.update(lines)
            whose = "" if (rank := ranks.launched_rank()) is None else f" of rank {rank}"
            heading = f"convscope: from the checks{whose}:"
            self._say("\n".join(map(paragraph, [heading, *lines])))

    def _fail_if_wrong(self) -> None:
        """A rank that the script started leaves this to it, or the other ranks would be killed."""
        recordings = [self._recorder.recording()]
        for path in self._saver.others_files():
            with contextlib.suppress(InputError):
                recordings.append(Recording.load(path))
        if failure := checks_failure(recordings):
            self._fail(1, failure)

    def join_group(self, rank: int) -> None:
        """The script's first process group has the last word on which rank this is."""
        if not self._has_joined:
            self._has_joined = True
            ranks.adopt(rank)
            self._saver.become(rank)

    def has_rows(self) -> bool:
        return bool(self._recorder.native.row_count())

    def save_before_exec(self, *, is_followed: bool) -> None:
        rows = self._recorder.native.row_count()
        self._saver.save()
        if rows > self._announced_rows:  # os.execvp tries once for each folder on PATH
            self._announced_rows = rows
            self._announce()
            if not is_followed:
                self._say("convscope: the program that exec starts is left alone.")

    def end(self) -> None:
        self._recorder.stop_timing()
        self._saver.finish()
        if not self._ended.acquire(blocking=False):
            return
        quiet = self._request.quiet or ranks.launched_rank()
        with self._own_imports:
            theirs = [] if self._saver.is_rank else self._saver.others_files()
            if self._recorder.native.row_count() or not theirs:
                if quiet:
                    self._say_findings(only_alarms=False)
                else:
                    view = table_view(self._request.label_of(self._saver.path))
                    self._say(text_of(self._recorder.recording(), view))
                self._announce()
            if theirs and ranks.launched_rank() is None:
                self._announce_ranks(theirs)
            if self._request.fail_on_wrong and not self._is_child:
                self._fail_if_wrong()
            self._close_blocks(theirs)
            self._auto.close()

    def _announce(self) -> None:
        if not self._recorder.native.row_count():
            self._say(
                "convscope: no convolution ran in this process; "
                "child processes are left alone, unless they are ranks."
            )
        elif (rows := self._saver.saved_rows) is not None:
            self._say(f"convscope: saved {rows} rows to {self._request.label_of(self._saver.path)}")

    def _announce_ranks(self, theirs: list[Path]) -> None:
        if len(theirs) > 1:
            stem, suffix = os.path.splitext(self._request.output_label)
            files = f"{shlex.quote(f'{stem}.rank')}*{suffix and shlex.quote(suffix)}"
            if len(rank_files.written(Path(self._request.output))) > len(theirs):
                # Without an earlier launch's.
                files = shlex.join(map(self._request.label_of, theirs))
            self._say(printable(f"convscope: `convscope report {files}` compares the ranks."))

    def _patterns_matched_in(self, recordings: list[Path]) -> bool:
        """Among them all, since ranks may hold different parts of a model."""
        if self._request.steps or self._request.seconds:  # they may have ended before a layer ran
            return not self._recorder.native.row_count()
        waiting = set(map(plain_pattern, self._request.layer_patterns))
        for path in recordings:
            with contextlib.suppress(InputError):
                layers = {row.layer for row in Recording.load(path) if row.layer is not None}
                matches = extension.module.matches_layer
                waiting = {p for p in waiting if not any(matches(p, name) for name in layers)}
            if not waiting:
                return True
        return False

    def _close_blocks(self, theirs: list[Path]) -> None:
        """`theirs` are the recordings of the ranks that this process may have started."""
        is_quiet = ranks.launched_rank() or self._request.explain  # which gives its test's own
        coverage = None if is_quiet else self._applied and self._applied._coverage()
        # A low share is a warning, which every rank gives as its block closes.
        if coverage and coverage.share and not coverage.is_low:
            self._say(printable(f"convscope: {coverage}"))
        try:
            with self._warnings_said(unless=bool(theirs) and not self._recorder.native.row_count()):
                self._blocks.close()
        except Error as error:  # such as a layer pattern that matched nothing
            message = f"convscope: {printable(str(error))}"
            if self._is_child:  # whose failure would have its launcher kill the other ranks
                self._say(message)
            elif not (theirs and self._patterns_matched_in(theirs)):
                self._fail(2 if isinstance(error, InputError) else 1, message)

    def _fail(self, status: int, message: str) -> None:
        extension.module.fail_unless_failed(status=status, message=f"{message}\n")
