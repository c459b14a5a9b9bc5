"""Replaces this process with a program that links libtorch, and preloads libconvscope.so into it.

csrc/library/launched.h tells how it reports, and program_saver.py makes the recording.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import stat
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from convscope.blocks.recorder import checked_limits
from convscope.errors import InputError
from convscope.launch.program_saver import leave_saver_behind
from convscope.launch.request import Request
from convscope.launch.script import rehearsal
from convscope.native import build, elf, extension, recipe
from convscope.native.stamp import LIBTORCH, Stamp
from convscope.picks.file import Picks
from convscope.version import __version__

PRELOAD_SEPARATORS = re.compile("[ :]")


@dataclass(frozen=True)
class Program:
    path: Path
    libraries: dict[str, Path | None]  # as it would get them by itself

    @staticmethod
    def named(name: str) -> Program | None:
        """None for what is to be run as a script, or refused as one."""
        is_here = os.path.exists(name)
        path = Path(name if is_here else shutil.which(name) or name).absolute()
        if not elf.segments(path):
            return None
        libraries = elf.libraries_of(path, os.environ) if elf.loader_of(path) else {}
        if LIBTORCH in libraries or "libtorch.so" in libraries:
            return Program(path, libraries)
        if not is_here:
            return None
        raise InputError(
            f"{name} is no Python script, and does not link libtorch dynamically. "
            f"If it starts one that does, put it first: {name} ... convscope run PROGRAM."
        )

    def check_startable(self) -> None:
        if missing := [name for name, path in self.libraries.items() if path is None]:
            raise InputError(f"{self.path} cannot find {missing[0]}. Set LD_LIBRARY_PATH for it.")
        if not os.access(self.path, os.X_OK):
            raise InputError(f"{self.path} is not executable.")
        if self.path.stat().st_mode & (stat.S_ISUID | stat.S_ISGID):
            raise InputError(f"{self.path} is setuid or setgid, so nothing can be preloaded.")

    def library(self, folder: Path | None) -> tuple[Path, Stamp]:
        """The one in `folder`; or else the program's own, or this package's, whichever fits."""
        libtorch = self.libraries[LIBTORCH]
        assert libtorch
        if folder and not (folder / recipe.LIBRARY).is_file():
            raise InputError(f"{folder} has no {recipe.LIBRARY}. `convscope build` writes one.")
        own = self.libraries.get(recipe.LIBRARY)
        choices = [folder / recipe.LIBRARY] if folder else [own, build.built(recipe.LIBRARY)]
        for path in filter(None, choices):
            stamp = Stamp.within(path)
            if stamp is None or stamp.convscope != __version__:
                fault = f"{path} is not from convscope {__version__}"
            elif stamp.code_bytes != elf.code_bytes(libtorch):
                fault = f"{self.path} has another libtorch than torch {stamp.torch}'s"
            else:
                return path.resolve(), stamp
        raise InputError(
            f"{fault}. Run `convscope build --library FOLDER --libtorch "
            f"{libtorch.resolve().parents[1]}`, and give --library FOLDER here."
        )


def _check_request(request: Request) -> None:
    for option, is_given in {
        "--time": request.timed,
        "--auto": request.auto_share is not None,
        "--save-fault": request.save_fault,
    }.items():
        if is_given:
            raise InputError(f"{option} needs a Python script, and this is a program.")
    if request.layer_patterns:
        raise InputError("A program's layers have no names. Select with --problems or --passes.")
    checked_limits(steps=request.steps, seconds=request.seconds)


def _given_environment() -> dict[str, str]:
    """Less the locale that Python gives itself in place of C."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError):
        entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        environment.pop("LC_CTYPE", None)
        environment.update(e.partition("=")[::2] for e in entries if e.startswith("LC_CTYPE="))
    return environment


def _restore_signals() -> None:
    """Python ignores these two as it starts, and keeps no note of what it was given.

    So they are taken to be as the parent has them, unless that is a Python or Node too, which
    ignores them for itself and not for what it starts.
    """
    ignored, parent = 0, Path(f"/proc/{os.getppid()}")
    with contextlib.suppress(OSError):
        ignored = int((parent / "status").read_bytes().partition(b"\nSigIgn:")[2][:17] or b"0", 16)
        if (parent / "exe").readlink().name.startswith(("python", "node")):
            ignored = 0
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN if ignored >> (number - 1) & 1 else signal.SIG_DFL)


def _preloading(
    program: Program, library: Path, environment: Mapping[str, str], folder: Path
) -> dict[str, str]:
    def with_preloaded(paths: Sequence[Path]) -> dict[str, str]:
        words = [environment.get("LD_PRELOAD", "")]  # first, as a sanitizer's must be
        for path in paths:
            if PRELOAD_SEPARATORS.search(str(path)):  # which LD_PRELOAD cannot escape
                link = Path(tempfile.mkdtemp(dir=folder), "link")
                link.symlink_to(path.parent)
                path = link / path.name
            if PRELOAD_SEPARATORS.search(str(path)):
                raise InputError(f"LD_PRELOAD cannot name {path}. Set TMPDIR to a plainer path.")
            words.append(str(path))
        return {**environment, "LD_PRELOAD": " ".join(filter(None, words))}

    # Our library's search path would win for any that the program does not ask for directly.
    now = elf.libraries_of(program.path, with_preloaded([library]))
    displaced = [
        own
        for name, own in program.libraries.items()
        if own and (other := now.get(name)) and name != recipe.LIBRARY
        if own.resolve() != other.resolve()
    ]
    return with_preloaded([library, *displaced])


def _write_request(request: Request, folder: Path) -> Picks | None:
    with rehearsal(request):
        rules = list(map(extension.module.rule_json, extension.module.open_rules()))
    picks = Picks.load(request.picks) if request.picks else None
    if picks is not None:
        (folder / "picks").write_text(json.dumps(picks.to_dict()))
    asked = {
        "rules": list(map(json.loads, rules)),
        "kernels": request.kernels,
        "steps": request.steps,
        "seconds": request.seconds,
        "follow_picks": bool(request.follow),
        "follow_calls": request.follow == "calls",
        "nvtx": request.nvtx,
        "check": request.check,
    }
    (folder / "request").write_text(json.dumps(asked))
    return picks


def launch_program(
    program: Program, words: Sequence[str], request: Request, library_folder: Path | None
) -> NoReturn:
    """It takes over this process and its id, so its signals and its exit status are its own."""
    _check_request(request)
    program.check_startable()
    # Before torch loads, which may add to the one and pin this thread.
    environment, cores = _given_environment(), os.sched_getaffinity(0)
    library, stamp = program.library(library_folder)
    folder = Path(tempfile.mkdtemp(prefix="convscope-run-"))
    try:
        picks = _write_request(request, folder)
        ours = _preloading(program, library, environment, folder) | {"CONVSCOPE_RUN": str(folder)}
        if "LD_PRELOAD" in environment:
            ours["CONVSCOPE_RUN_PRELOAD"] = environment["LD_PRELOAD"]
        os.sched_setaffinity(0, cores)
        leave_saver_behind(request, folder, stamp, picks)
        _restore_signals()
        os.execve(program.path, list(words), ours)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
