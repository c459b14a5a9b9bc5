"""Launches scripts as `convscope run` does, with as few imports of torch as can be.

The command line runs in the test's own process, up to its exec. The script then gets a new
interpreter, or a bare fork.
"""

import itertools
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import forked_python
from convscope.cli.main import main

TIMEOUT = 280


class _Exec(BaseException):
    pass


def launch(*words, cwd, env=None, fresh=False):
    def execve(_, command, environment):
        raise _Exec(command, environment)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(_Exec) as caught:
        patch.chdir(cwd)
        patch.setattr(os, "execve", execve)
        for name, value in (env or {}).items():
            patch.setenv(name, value)
        main(["run", *map(str, words)])
    command, environment = caught.value.args
    if not fresh:
        return in_fork(command, environment, cwd)
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT}
    return subprocess.run(command, env=environment, cwd=cwd, **options)


def in_fork(command, environment, cwd):
    """Output goes to files, since what the script leaves running would hold a pipe open."""
    target = itertools.dropwhile(lambda word: word[0] == "-" and word != "-m", command[1:])
    words = [*forked_python.command(bare=True), *target]
    options = {"env": environment, "cwd": cwd, "timeout": TIMEOUT, "stdin": subprocess.DEVNULL}
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as errors:
        status = subprocess.call(words, stdout=out, stderr=errors, **options)
        texts = [Path(file.name).read_text() for file in (out, errors)]
    return subprocess.CompletedProcess(command, status, *texts)
