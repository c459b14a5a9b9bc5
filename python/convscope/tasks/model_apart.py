"""Records a named model for a command that goes on to time its problems.

A process keeps its CUDA context for life. On a GPU in exclusive-process mode that would lock the
worker out, so there the model runs in a process of its own.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from convscope.bench import own_python
from convscope.errors import Error, InputError
from convscope.native import driver
from convscope.results.recording import Recording
from convscope.tasks.models import Setup, impose_flags, observe_model

BAD_INPUT = 2
STDERR = 2


def observe_before_timing(
    spec: str, setup: Setup, device: int, follow: bool | str = False
) -> Recording:
    """As `observe_model`."""
    if not driver.is_exclusive(device):
        return observe_model(spec, setup, device, follow)
    impose_flags(setup)  # which the timing is to have too
    order = msgspec.json.encode((spec, setup, device, follow)).decode()
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}  # the model is the user's
    with tempfile.TemporaryDirectory(prefix="convscope-") as folder:
        answer = Path(folder, "answer")
        command = [*own_python.command(__name__), order, str(answer)]
        status = subprocess.call(command, env=os.environ | path, stdout=STDERR)
        if not status:
            return Recording.load(answer)
        why = answer.read_text() if answer.exists() else f"{spec} ended with status {status}."
    raise (InputError if status == BAD_INPUT else Error)(why)


def _serve(text: str, answer: Path) -> None:
    """The answer is a recording, or an error's message."""
    order = msgspec.json.decode(text, type=tuple[str, Setup, int, bool | str])
    try:
        observe_model(*order).save(answer)
    except Error as error:
        answer.write_text(str(error), errors="backslashreplace")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
