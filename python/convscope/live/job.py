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

from convscope.errors import Error, InputError
from convscope.live import ranks
from convscope.live.request import Request, make_recorder, open_rules
from convscope.live.saver import Saver
from convscope.native import extension
from convscope.values.table import View, printable, text_of

if TYPE_CHECKING:
    from convscope.live.step_timer import Schedule

STDERR = 2


class Job:
    """Making one opens the blocks. `startup/sitecustomize.py` does that, and calls the methods.

    `own_imports` must be open around anything that may import. `say` writes a line to stderr.
    """

    def __init__(
        self,
        request: Request,
        *,
        own_imports: contextlib.AbstractContextManager[None],
        say: Callable[[str], None],
    ) -> None:
        self._request, self._own_imports, self._say = request, own_imports, say
        self._ended = threading.Lock()
        self._announced_rows = 0
        self._blocks = contextlib.ExitStack()
        self._recorder = make_recorder(request)
        with self._warnings_said():
            open_rules(request, self._blocks)
        self._saver = Saver(self._recorder, Path(request.output), own_imports=own_imports, say=say)
        self._recorder.open(self._schedule() if request.timed else None)
        self._saver.start()

    def _schedule(self) -> Schedule:
        from convscope.live.step_timer import Schedule

        return Schedule(warmup=self._request.warmup, last_step=self._request.steps)

    @contextlib.contextmanager
    def _warnings_said(self) -> Iterator[None]:
        """The script's filters must neither hide that a rule is not kept, nor make it an error."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "convscope")
            yield
        for warning in caught:
            self._say(printable(str(warning.message)))

    def save_before_exec(self) -> None:
        rows = self._recorder.native.row_count()
        self._saver.save()
        if rows > self._announced_rows:  # os.execvp tries once for each folder on PATH
            self._announced_rows = rows
            self._announce()
            self._say("convscope: the program that exec starts is left alone.")

    def end(self) -> None:
        self._recorder.stop_timing()
        self._saver.finish()
        if not self._ended.acquire(blocking=False):
            return
        quiet = self._request.quiet or ranks.launched_rank()
        with self._own_imports:
            if not quiet:
                self._say(text_of(self._recorder.recording(), self._view()))
            self._announce()
            self._close_blocks()

    def _view(self) -> View:
        report = shlex.join(["convscope", "report", self._request.output_label, "--top", "all"])
        return View(fit=os.isatty(STDERR), how_to_see_all=f"`{report}` prints them all.")

    def _announce(self) -> None:
        if not self._recorder.native.row_count():
            self._say(
                "convscope: no convolution ran in this process; child processes are left alone."
            )
        elif (rows := self._saver.saved_rows) is not None:
            self._say(f"convscope: saved {rows} rows to {self._request.output_label}")

    def _close_blocks(self) -> None:
        try:
            with self._warnings_said():
                self._blocks.close()
        except Error as error:  # such as a layer pattern that matched nothing
            status = 2 if isinstance(error, InputError) else 1
            self._fail(status, f"convscope: {printable(str(error))}")

    def _fail(self, status: int, message: str) -> None:
        extension.module.fail_unless_failed(status=status, message=f"{message}\n")
