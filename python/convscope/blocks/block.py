"""What record, force, ban and apply return."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Generic, ParamSpec, TypeVar

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

_OUR_FILES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


def _users_frame() -> tuple[int, str, int]:
    """The stack level from our caller, the file and the line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame, level = frame.f_back, level + 1
    return level, frame.f_code.co_filename, frame.f_lineno


def warn(text: str) -> None:
    """At the user's line, however deep within convscope this is."""
    warnings.warn(f"convscope: {text}", stacklevel=_users_frame()[0])


class Block(Generic[T]):
    """For a `with` statement, or as a decorator. One that gets neither warns when it is dropped.

    `prepare` checks the arguments, and returns what does the work once it is entered. It is called
    at once, and again for each use after the first.
    """

    def __init__(self, name: str, prepare: Callable[[], AbstractContextManager[T]]) -> None:
        self._prepare = prepare
        self._prepared = [prepare()]
        self._entered: list[AbstractContextManager[T]] = []
        text = (
            f"convscope: {name}(...) had no effect, because its block was never entered. "
            f"Write `with convscope.{name}(...):`."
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
