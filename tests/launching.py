"""Launches scripts as `convscope run` does, with as few imports of torch as can be.

The command line runs in the test's own process, up to its exec. The script then gets a new
interpreter, or a fork of one that has imported torch and nothing of convscope's. That is this file,
run as a program. The fork starts `sitecustomize` as `site` would, and ends as any interpreter does.
"""

import atexit
import contextlib
import functools
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT = 280


class _Exec(BaseException):
    pass


def launch(*words, cwd, env=None, fresh=False):
    import pytest

    from convscope.cli.main import main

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


@functools.cache
def _server():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, __file__], text=True, **pipes)
    atexit.register(server.communicate)
    return server


def in_fork(command, environment, cwd):
    with tempfile.TemporaryDirectory() as folder:
        logs = [f"{folder}/stdout", f"{folder}/stderr"]
        print(json.dumps([command, environment, str(cwd), logs]), file=_server().stdin, flush=True)
        status = int(_server().stdout.readline())
        return subprocess.CompletedProcess(command, status, *(Path(x).read_text() for x in logs))


def _serve():
    """Returns in each fork, with what it is to run."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.kill(child, signal.SIGKILL))
        signal.alarm(TIMEOUT)
        status = os.waitpid(child, 0)[1]
        signal.alarm(0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    os._exit(0)


def _become(command, environment, cwd, logs):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate([os.devnull, *logs]):
        os.dup2(os.open(path, os.O_RDWR | os.O_CREAT), number)
    sys.path[:1] = [cwd, *environment["PYTHONPATH"].split(os.pathsep)]
    sys.modules.pop("sitecustomize", None)
    with contextlib.suppress(ImportError):
        import sitecustomize  # noqa: F401
    first = next(place for place, word in enumerate(command) if place and word[0] != "-")
    sys.argv = command[first:]
    if command[first - 1] == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    import gc

    import torch  # noqa: F401

    gc.freeze()  # or each fork would go through torch's objects as it ends
    _become(*_serve())
