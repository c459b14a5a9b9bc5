"""Hands a launch on to the Python processes that a script starts, since any may be a rank.

The script's environment stays its own, so ours is added as each such process starts, or a wrapper
that may lead to one. Other programs never see it. `startup/sitecustomize.py` loads this file
before the script runs, so it too imports nothing new and quotes its annotations.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from typing import Any

    Word = str | bytes | os.PathLike[str]
    Environment = dict[str, str]
    # From a new process's environment, its rank and its receipt, to what it starts with.
    Extend = Callable[[Environment, int | None, str], Environment]

# A launcher gives its processes a value of their own for one of these. Workers inherit theirs.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
# The last is all that `accelerate launch` tells a single process.
LAUNCHERS_VARIABLES = (*RANK_VARIABLES, "ACCELERATE_MIXED_PRECISION")
SHELL_SYNTAX = str.maketrans(dict.fromkeys("'\"`;&|()<>=", " "))
# What these start is another job, which may run long after this one.
SCHEDULERS = frozenset(("sbatch", "qsub", "bsub", "condor_submit", "at", "tmux", "screen"))
WORDS_READ = 200  # of a command, since a linker's may name thousands of files
SHEBANG_BYTES = 512
FOLDER_PLACE, ENVIRONMENT_PLACE = 4, 5  # among the arguments of _posixsubprocess.fork_exec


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


def _leads_to_python(word: str, folder: str) -> bool:
    """It names a Python, one of our Python's commands, or a script, which may start anything."""
    name = os.path.basename(word)
    if name.startswith("python") or name.endswith((".py", ".sh")):
        return True
    for path in (os.path.join(folder, word), os.path.join(os.path.dirname(sys.executable), name)):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                return file.read(2) == b"#!"
    return False


def _is_wrapper(program: str, words: "Sequence[Word]", folder: str) -> bool:
    if os.path.basename(program).startswith("python"):  # another one, or ours with -E
        return False
    parts = " ".join(map(os.fsdecode, words[1:])).translate(SHELL_SYNTAX).split()
    parts = [program, *parts[:WORDS_READ]]
    is_queued = not SCHEDULERS.isdisjoint(map(os.path.basename, parts))
    return not is_queued and any(_leads_to_python(word, folder) for word in parts)


def launchers_values(environment: "Mapping[str, str]") -> str:
    return "|".join(environment.get(name, "") for name in LAUNCHERS_VARIABLES)


def given_rank(environment: "Mapping[str, str]", inherited: str) -> "int | None":
    """`inherited` are the `launchers_values` of the process that it comes from."""
    pairs = zip(launchers_values(environment).split("|"), inherited.split("|"), strict=False)
    if all(value in ("", was) for value, was in pairs):
        return None
    numbers = (environment.get(name, "") for name in RANK_VARIABLES)
    return int(next(filter(str.isdecimal, numbers), 0))


def _entries(given: "Mapping[Any, Any] | None") -> "list[bytes] | None":
    if given is None:
        return None
    return [os.fsencode(k) + b"=" + os.fsencode(v) for k, v in given.items()]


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
    """Wraps the calls by which Python starts a program.

    `rank_to_pass_on` gives this process's rank while it is no more than a wrapper itself.
    """

    def __init__(
        self,
        extend: "Extend",
        may_be_ranks: "Callable[[], bool]",
        rank_to_pass_on: "Callable[[], int | None]",
        receipts: "Any",
    ) -> None:
        self._extend, self._may_be_ranks = extend, may_be_ranks
        self._rank_to_pass_on, self._receipts = rank_to_pass_on, receipts
        self.started_wrapper = False

    def _plan(
        self,
        programs: "Iterable[Word]",
        words: "Sequence[Word]",
        entries: "list[bytes] | None",
        folder: "Word | None" = None,
    ) -> "tuple[Environment | None, int | None, str]":
        """The environment, rank and receipt. With none, the call stays as it was."""
        try:
            if not self._may_be_ranks():
                return None, None, ""
            folder = os.fsdecode(folder or "")
            paths = (os.path.join(folder, os.fsdecode(path)) for path in programs)
            program = next(filter(os.path.isfile, paths))
            given = _inherited() if entries is None else _parsed(entries)
            rank = None if entries is None else given_rank(given, launchers_values(os.environ))
            is_python = os.access(program, os.R_OK) and _runs_this_python(program)
            is_direct = is_python and not _skips_sitecustomize(words)
            if rank is not None and not is_direct:
                receipt = self._receipts.issue()
                return None if is_python else self._extend(given, rank, receipt), rank, receipt
            if not is_direct and not _is_wrapper(program, words, folder):
                return None, None, ""
            self.started_wrapper |= not is_direct
            if rank is None and not (is_direct and "-c" in map(os.fsdecode, words)):  # a worker
                rank = self._rank_to_pass_on()
            return self._extend(given, rank, ""), rank, ""
        except (OSError, StopIteration, TypeError, ValueError):
            return None, None, ""

    def _started(self, start: "Callable[[], int]", rank: "int | None", receipt: str) -> int:
        pid = os.getpid()  # which is no running child, should `start` fail
        try:
            pid = start()
        finally:
            if receipt:
                self._receipts.expect(receipt, pid, rank)
        return pid

    def for_exec(
        self, program: "Word", words: "Sequence[Word]", given: "Any", rank: "int | None"
    ) -> "Environment | None":
        """The environment of a program that takes this process's place."""
        try:
            environment = _inherited() if given is None else _parsed(_entries(given) or [])
            own = given_rank(environment, launchers_values(os.environ))
            if rank is None and own is None and self._plan([program], words, None)[0] is None:
                return None
            return self._extend(environment, rank if own is None else own, "")
        except (AttributeError, TypeError, ValueError):
            return None

    def for_shell(self, command: "Word") -> "Word":
        """What os.system is to run."""
        ours = self._plan(["/bin/sh"], ["sh", "-c", command], None)[0]
        if not ours:
            return command
        theirs = _inherited()
        quoted = {k: v.replace("'", "'\\''") for k, v in ours.items() if theirs.get(k) != v}
        return "".join(f"export {k}='{v}'; " for k, v in quoted.items()) + os.fsdecode(command)

    def follow(self) -> None:
        """For when `subprocess` has been imported."""
        low_level: Any = sys.modules.get("_posixsubprocess")
        if low_level is None:  # the script has a subprocess.py of its own
            return
        fork_exec, posix_spawn = low_level.fork_exec, os.posix_spawn

        def our_fork_exec(*arguments: "Any") -> object:
            words, programs, *_ = changed = list(arguments)
            ours, rank, receipt = self._plan(
                programs, words, arguments[ENVIRONMENT_PLACE], arguments[FOLDER_PLACE]
            )
            if ours:
                changed[ENVIRONMENT_PLACE] = _entries(ours)
            return self._started(lambda: fork_exec(*changed), rank, receipt)

        def our_posix_spawn(path: "Any", words: "Any", given: "Any", /, **options: "Any") -> int:
            ours, rank, receipt = self._plan([path], words, _entries(given))
            return self._started(
                lambda: posix_spawn(path, words, ours or given, **options), rank, receipt
            )

        low_level.fork_exec = our_fork_exec
        vars(os)["posix_spawn"] = our_posix_spawn
        names = vars(sys.modules["subprocess"])
        if "_fork_exec" in names:  # from Python 3.11
            names["_fork_exec"] = our_fork_exec
