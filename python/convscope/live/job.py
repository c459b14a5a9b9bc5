"""convscope inside a launched script, from its import of torch to its end."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from convscope.errors import Error, InputError
from convscope.live import ranks
from convscope.live.request import Request, make_recorder, open_rules
from convscope.live.saver import Saver
from convscope.native import extension
from convscope.values.table import printable

MOST_ROWS_AT_EXIT = 400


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
        self._recorder.native.open()
        self._saver.start()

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
        self._saver.finish()
        if not self._ended.acquire(blocking=False):
            return
        quiet = self._request.quiet or ranks.launched_rank()
        with self._own_imports:
            if not quiet and self._recorder.native.row_count() <= MOST_ROWS_AT_EXIT:
                self._say(str(self._recorder.recording()))
            self._announce()
            self._close_blocks()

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
            extension.module.fail_unless_failed(
                status=2 if isinstance(error, InputError) else 1,
                message=f"convscope: {printable(str(error))}\n",
            )
