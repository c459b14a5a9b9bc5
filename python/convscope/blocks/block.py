"""What record, force, ban and apply return."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import TracebackType
from typing import Generic, ParamSpec, TypeVar

from convscope.errors import Error, InputError

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)

# While a block opens by start(), and not by `with`.
is_starting = ContextVar("is_starting", default=False)


def _users_frame() -> tuple[int, str, int]:
    """The stack level from our caller, the file and the line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame, level = frame.f_back, level + 1
    return level, frame.f_code.co_filename, frame.f_lineno


def warn(text: str) -> None:
    """At the user's line, however deep within convscope this is."""
    warnings.warn(f"convscope: {text}", stacklevel=_users_frame()[0])


def attach() -> None:
    """For a block's start. The first call puts in place all that sees and names convolutions."""
    from convscope.compiled import names  # which imports torch

    names.attach()


class Block(Generic[T]):
    """For `with`, as a decorator, or for start() and stop(). One that gets none warns when dropped.

    `prepare` checks the arguments, and returns what does the work once it is entered. It is called
    at once, and again for each use after the first.
    """

    def __init__(self, name: str, prepare: Callable[[], AbstractContextManager[T]]) -> None:
        self._name, self._prepare = name, prepare
        self._started: tuple[AbstractContextManager[T], T] | None = None
        self._in_use = threading.Lock()  # from start() to stop(), and never waited for
        self._prepared = [prepare()]
        self._entered: list[AbstractContextManager[T]] = []
        text = (
            f"convscope: {name}(...) had no effect, because its block was never entered. "
            f"Write `with convscope.{name}(...):`, or call its start()."
        )
        _, file, line = _users_frame()
        self._warning = weakref.finalize(
            self, lambda: warnings.warn_explicit(text, UserWarning, file, line)
        )

    def _take(self) -> AbstractContextManager[T]:
        self._warning.detach()
        with contextlib.suppress(IndexError):
            return self._prepared.pop()
        return self._prepare()

    def __enter__(self) -> T:
        work = self._take()
        value = work.__enter__()
        self._entered.append(work)
        return value

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._entered.pop().__exit__(kind, error, traceback)

    def start(self) -> T:
        """Opens it on every thread, until stop() or the process's end. Returns what `with` would.

        Nobody need keep the block. A force, ban or apply also holds in a child forked meanwhile.
        """
        if not self._in_use.acquire(blocking=False):
            raise InputError(f"This {self._name} block has already been started.")
        starting = is_starting.set(True)
        try:
            work = self._take()
            value = work.__enter__()
        except BaseException:
            self._in_use.release()
            raise
        finally:
            is_starting.reset(starting)
        self._started, self._process = (work, value), os.getpid()
        atexit.register(self._stop_at_exit)  # which also keeps it alive
        return value

    def stop(self) -> T:
        """Closes what start() opened, and returns the same as that did."""
        started, self._started = self._started, None
        if not started:
            raise InputError(f"This {self._name} block is not started, so it cannot be stopped.")
        atexit.unregister(self._stop_at_exit)
        self._in_use.release()
        work, value = started
        work.__exit__(None, None, None)
        return value

    def _stop_at_exit(self) -> None:
        """For the remarks that a block makes as it closes."""
        try:
            if self._process == os.getpid():
                self.stop()
        except Error as error:
            warn(str(error))

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        self._warning.detach()

        @functools.wraps(function)
        def within(*arguments: P.args, **keywords: P.kwargs) -> R:
            with self._take():
                return function(*arguments, **keywords)

        return within


def block(prepare: Callable[P, AbstractContextManager[T]]) -> Callable[P, Block[T]]:
    @functools.wraps(prepare)
    def make(*arguments: P.args, **keywords: P.kwargs) -> Block[T]:
        return Block(prepare.__name__, functools.partial(prepare, *arguments, **keywords))

    return make
