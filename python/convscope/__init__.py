"""See, time and choose the cuDNN algorithms behind PyTorch's convolutions."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from convscope.errors import Error, InputError
    from convscope.live.recorder import record
    from convscope.live.rules import apply, ban, force
    from convscope.tasks.candidates import candidates
    from convscope.tasks.compare import compare
    from convscope.tasks.find import find
    from convscope.tasks.tune import tune
    from convscope.values.picks import Picks
    from convscope.values.problem import Problem
    from convscope.values.recording import Recording

__version__ = "0.1.0"

__all__ = [
    "Error",
    "InputError",
    "Picks",
    "Problem",
    "Recording",
    "apply",
    "ban",
    "candidates",
    "compare",
    "find",
    "force",
    "record",
    "tune",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "Error": "errors",
    "InputError": "errors",
    "Picks": "values.picks",
    "Problem": "values.problem",
    "Recording": "values.recording",
    "apply": "live.rules",
    "ban": "live.rules",
    "candidates": "tasks.candidates",
    "compare": "tasks.compare",
    "find": "tasks.find",
    "force": "live.rules",
    "record": "live.recorder",
    "tune": "tasks.tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'convscope' has no attribute {name!r}")
    return getattr(importlib.import_module(f"convscope.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
