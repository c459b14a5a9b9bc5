"""The errors that convscope raises on purpose. The command line turns each into one message."""

import contextlib
from collections.abc import Iterator


class Error(RuntimeError):
    """Something could not be done here: no GPU, no compiler, a worker that would not start."""


class InputError(Error, ValueError):
    """An argument or a file is wrong. The message names the cause."""


@contextlib.contextmanager
def as_input_error(subject: str, *kinds: type[Exception]) -> Iterator[None]:
    """An error of these kinds becomes one sentence: the subject, and then the cause."""
    try:
        yield
    except kinds as error:
        cause = error.strerror if isinstance(error, OSError) else error
        end = "" if isinstance(error, InputError) else "."
        raise InputError(f"{subject}: {cause}{end}") from None
