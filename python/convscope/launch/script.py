"""Replaces this process with a plain `python script`, in which convscope will attach.

script.py -> exec -> startup/sitecustomize.py -> the script imports torch -> job.py
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NoReturn

from convscope.blocks.recorder import checked_limits
from convscope.errors import InputError
from convscope.launch.children import SHEBANG_BYTES, is_command_of_this_python
from convscope.launch.request import Request, open_rules
from convscope.launch.startup import sitecustomize as startup
from convscope.native import elf
from convscope.values.units import counted

# Installers begin a Python script so too, with a second line that has the shell start Python.
SHELL_SHEBANG = re.compile(rb"#!.*[/ ](?:ba|da|k|z)?sh(?:[ \t\r].*)?\n(?!['\"]{2})")


def _is_shell_script(path: Path) -> bool:
    if not path.is_file() or path.suffix == ".py":
        return False
    with open(path, "rb") as file:
        return bool(SHELL_SHEBANG.match(file.read(SHEBANG_BYTES)))


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str  # a script, or a module
    is_module: bool = False
    arguments: tuple[str, ...] = ()

    def _as_command(self) -> Target:
        """Such as torchrun or accelerate, which are scripts on PATH."""
        program = shutil.which(self.name)
        if program and is_command_of_this_python(program):
            return replace(self, name=program)
        if self.name.startswith("python") and program:
            raise InputError(f"Leave out {self.name}: convscope starts the script itself.")
        if program:
            raise InputError(
                f"{self.name} is no script of this Python's. "
                f"If it starts one, put it first: {self.name} ... convscope run SCRIPT."
            )
        raise InputError(f"There is no script {self.name}. For a module, use -m.")

    def found(self) -> Target:
        if not self.is_module:
            if elf.segments(Path(self.name)):
                raise InputError(
                    f"{self.name} is no Python script. Record it with `convscope run`, and give "
                    "the recording instead."
                )
            if _is_shell_script(Path(self.name)):
                raise InputError(
                    f"{self.name} is a shell script. Put `convscope run` inside it, on the line "
                    "that starts the Python script or the program."
                )
            return self if Path(self.name).exists() else self._as_command()
        # Only the top level is looked for: finding a submodule would import its package.
        top, path = self.name.partition(".")[0], [os.getcwd(), *sys.path]
        if not top or not any(
            finder.find_spec(top, path if finder is PathFinder else None)
            for finder in sys.meta_path
        ):
            raise InputError(f"There is no module {self.name}.")
        return self

    def words(self) -> list[str]:
        """As they follow the options of python, or of convscope."""
        lead = ["-m"] if self.is_module else ["--"] if self.name.startswith("-") else []
        return [*lead, self.name, *self.arguments]

    def folder(self) -> str:
        """Where its own modules are."""
        return os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.name))


class _Rehearsed(Exception):
    """Leaves blocks without their closing check that they matched something."""


@contextlib.contextmanager
def rehearsal(request: Request) -> Iterator[None]:
    """Only opening the rules shows whether they are valid. It costs an import of torch."""
    # OpenMP may pin this thread when torch loads it, and the script would inherit that.
    cores = os.sched_getaffinity(0)
    with warnings.catch_warnings(), contextlib.suppress(_Rehearsed):
        warnings.simplefilter("ignore")  # the job gives them
        with contextlib.ExitStack() as blocks:
            open_rules(request, blocks)
            yield
            raise _Rehearsed
    os.sched_setaffinity(0, cores)


def _interpreter_flags() -> list[str]:
    """This interpreter's, less those that would keep `sitecustomize` from running."""
    flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if sys.flags.isolated:
        flags += ["-s", "-P"] if sys.version_info >= (3, 11) else ["-s"]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")
    return [flag for flag in flags if flag not in ("-E", "-I", "-S")]


def _startup_environment(request: Request, target: Target) -> dict[str, str]:
    """`sitecustomize` undoes all of this before the script starts."""
    environment = dict(os.environ)
    if sys.flags.ignore_environment:
        environment = {k: v for k, v in environment.items() if not k.startswith("PYTHON")}
    path = filter(None, (startup.FOLDER, environment.get("PYTHONPATH")))
    environment["PYTHONPATH"] = os.pathsep.join(path)
    # This interpreter has changed a C locale into C.UTF-8, which hides the reason for the mode.
    if sys.flags.utf8_mode:
        environment["PYTHONUTF8"] = "1"
    for name in environment.keys() | os.environ.keys():
        if (was := os.environ.get(name)) != environment.get(name):
            environment[startup.ORIGINAL + name] = "" if was is None else f"={was}"
    folder = target.folder()
    own_path = sorted(sys.path, key=lambda entry: os.path.realpath(entry) == folder)
    must_attach = request.has_rules or request.explain or request.fail_on_wrong
    return environment | {
        startup.REQUEST: request.to_text(),
        startup.OWN_PATH: os.pathsep.join(map(os.path.abspath, own_path)),
        startup.OUTPUT_FOLDER: os.path.dirname(request.output),
        startup.ON_FAILURE: "stop" if must_attach else "go on",
    }


def prepare(target: Target, request: Request) -> tuple[list[str], dict[str, str]]:
    """The command that starts the script, and its environment. Raises for a bad request."""
    target = target.found()
    request = replace(request, launched_at=time.time())
    checked_limits(steps=request.steps, seconds=request.seconds)
    counted("--warmup", request.warmup, least=0)
    environment = _startup_environment(request, target)  # before torch can add to it
    if request.has_rules:
        with rehearsal(request):
            pass
    command = [sys.executable, *_interpreter_flags()]
    return [*command, *target.words()], environment


def launch(target: Target, request: Request) -> NoReturn:
    """The script takes over this process and its id."""
    os.execve(sys.executable, *prepare(target, request))
