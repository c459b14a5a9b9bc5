"""Hands a launch on to the Python processes that a script starts, since any may be a rank.

The script's environment stays its own, so ours is added as each such process starts, and other
programs never see it. `startup/sitecustomize.py` loads this file before the script runs, so it too
imports nothing new and quotes its annotations.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import Any

    Word = str | bytes | os.PathLike[str]
    # From a new process's environment and the rank that it is given, to what it starts with.
    Extend = Callable[[dict[str, str], int | None], dict[str, str]]

# A launcher gives its processes a value of their own for one of these. Workers inherit theirs.
# The last is all that `accelerate launch` tells a single process.
LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "ACCELERATE_MIXED_PRECISION")
SHEBANG_BYTES = 512
ENVIRONMENT_PLACE = 5  # among the arguments of _posixsubprocess.fork_exec


def is_command_of_this_python(program: str) -> bool:
    """Such as torchrun. An installer writes the interpreter's path into its first lines."""
    with open(program, "rb") as file:
        start = file.read(SHEBANG_BYTES)
    python = os.path.join(os.path.dirname(sys.executable), "python")
    return start.startswith(b"#!") and os.fsencode(python) in start


def _runs_this_python(program: str) -> bool:
    if not os.path.samefile(program, sys.executable):
        return is_command_of_this_python(program)
    # Virtual environments share an interpreter, and differ in where they link to it from.
    return os.path.samefile(os.path.dirname(program) or ".", os.path.dirname(sys.executable))


def _skips_sitecustomize(words: "Sequence[Word]") -> bool:
    for word in map(os.fsdecode, words[1:]):
        if not word.startswith("-") or word[1:2] in ("c", "m"):
            break
        if word[1:2] not in ("-", "W", "X") and set(word) & set("EIS"):
            return True
    return False


def _given_rank(environment: "Mapping[str, str]") -> "int | None":
    given = (name for name in LAUNCHERS_VARIABLES if name in environment)
    if all(environment[name] == os.environ.get(name) for name in given):
        return None
    numbers = (environment.get(name, "") for name in ("RANK", "LOCAL_RANK"))
    return int(next(filter(str.isdecimal, numbers), 0))


def _parsed(entries: "list[bytes]") -> "dict[str, str]":
    return {name: value for name, _, value in (os.fsdecode(e).partition("=") for e in entries)}


def _inherited() -> "dict[str, str]":
    """As the C library has it: os.environ lacks what torch's libraries have set."""
    if "ctypes" not in sys.modules:  # and so no torch either
        return dict(os.environ)
    import ctypes

    entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
    found: list[bytes] = []
    while entries and (entry := entries[len(found)]) is not None:
        found.append(entry)
    return _parsed(found)


class Children:
    """Wraps the two calls by which `subprocess` and `multiprocessing` start a program."""

    def __init__(self, extend: "Extend", may_be_ranks: "Callable[[], bool]") -> None:
        self._extend, self._may_be_ranks = extend, may_be_ranks

    def _environment_for(
        self, programs: "Iterable[Word]", words: "Sequence[Word]", entries: "list[bytes] | None"
    ) -> "dict[str, str] | None":
        """None leaves the call as it was, errors and all."""
        try:
            program = next(path for path in map(os.fsdecode, programs) if os.path.isfile(path))
            if not self._may_be_ranks() or not _runs_this_python(program):
                return None
            if _skips_sitecustomize(words):
                return None
            if entries is None:
                return self._extend(_inherited(), None)
            return self._extend(given := _parsed(entries), _given_rank(given))
        except (OSError, StopIteration, TypeError, ValueError):
            return None

    def follow(self) -> None:
        """For when `subprocess` has been imported."""
        low_level: Any = sys.modules.get("_posixsubprocess")
        if low_level is None:  # the script has a subprocess.py of its own
            return
        fork_exec, posix_spawn = low_level.fork_exec, os.posix_spawn

        def our_fork_exec(*arguments: "Any") -> object:
            words, programs, *_ = changed = list(arguments)
            if ours := self._environment_for(programs, words, arguments[ENVIRONMENT_PLACE]):
                changed[ENVIRONMENT_PLACE] = [os.fsencode(f"{k}={v}") for k, v in ours.items()]
            return fork_exec(*changed)

        def our_posix_spawn(path: "Any", words: "Any", given: "Any", /, **options: "Any") -> int:
            entries = None
            if given is not None:
                entries = [os.fsencode(k) + b"=" + os.fsencode(v) for k, v in given.items()]
            ours = self._environment_for([path], words, entries)
            return posix_spawn(path, words, ours or given, **options)

        low_level.fork_exec = our_fork_exec
        vars(os)["posix_spawn"] = our_posix_spawn
        names = vars(sys.modules["subprocess"])
        if "_fork_exec" in names:  # from Python 3.11
            names["_fork_exec"] = our_fork_exec
