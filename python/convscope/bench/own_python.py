"""Starting a Python process of our own, in which a user's modules shadow none of ours."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def command(module: str) -> list[str]:
    """As -m, but without the current folder on the path. Python 3.10 has no switch for that."""
    start = "import sys; sys.path[:] = filter(None, sys.path); import runpy"
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-c", f"{start}; {run}"]


def search_path() -> str:
    """For PYTHONPATH: this process's, with the script's own folders last."""
    script = getattr(sys.modules.get("__main__"), "__file__", None) or "."
    theirs = {os.path.dirname(os.path.realpath(script)), os.path.realpath(".")}
    for name in ("convscope", "torch"):
        if file := getattr(sys.modules.get(name), "__file__", None):
            theirs.discard(str(Path(file).resolve().parents[1]))
    entries = sorted(filter(None, sys.path), key=lambda entry: os.path.realpath(entry) in theirs)
    return os.pathsep.join(entries)
