"""See, time and choose the cuDNN algorithms behind PyTorch's convolutions."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convscope.errors import Error, InputError
    from convscope.live.applied import Applied
    from convscope.live.auto.block import auto
    from convscope.live.recorder import record
    from convscope.live.rules import apply, ban, force
    from convscope.report.diff import Change, Diff, Side, diff
    from convscope.report.saved import load
    from convscope.tasks.advise import advise
    from convscope.tasks.candidates import candidates
    from convscope.tasks.compare import compare
    from convscope.tasks.find import find
    from convscope.tasks.sweep import sweep
    from convscope.tasks.tune import tune
    from convscope.values.advice import Advice, Finding
    from convscope.values.candidates import Candidate, Candidates, Engine, Knob
    from convscope.values.check import Check
    from convscope.values.comparison import Choice, Compared, Comparison, Unfinished
    from convscope.values.environment import Environment, Hardware
    from convscope.values.ids import AlgorithmId
    from convscope.values.kernels import Kernel
    from convscope.values.picks import Pick, Picks, Section
    from convscope.values.problem import Problem
    from convscope.values.recording import Convolution, Recording, Step, Trial, Unshaped
    from convscope.values.startup import Startup
    from convscope.values.sweep import Point, Sweep
    from convscope.values.words import Basis, Chosen, KernelKind, Status, Verdict

__version__ = "0.2.0"

__all__ = [
    "Advice",
    "AlgorithmId",
    "Applied",
    "Basis",
    "Candidate",
    "Candidates",
    "Change",
    "Check",
    "Choice",
    "Chosen",
    "Compared",
    "Comparison",
    "Convolution",
    "Diff",
    "Engine",
    "Environment",
    "Error",
    "Finding",
    "Hardware",
    "InputError",
    "Kernel",
    "KernelKind",
    "Knob",
    "Pick",
    "Picks",
    "Point",
    "Problem",
    "Recording",
    "Section",
    "Side",
    "Startup",
    "Status",
    "Step",
    "Sweep",
    "Trial",
    "Unfinished",
    "Unshaped",
    "Verdict",
    "advise",
    "apply",
    "auto",
    "ban",
    "candidates",
    "compare",
    "diff",
    "find",
    "force",
    "load",
    "record",
    "sweep",
    "tune",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "errors": ("Error", "InputError"),
    "live.applied": ("Applied",),
    "live.auto.block": ("auto",),
    "live.recorder": ("record",),
    "live.rules": ("apply", "ban", "force"),
    "report.diff": ("Change", "Diff", "Side", "diff"),
    "report.saved": ("load",),
    "tasks.advise": ("advise",),
    "tasks.candidates": ("candidates",),
    "tasks.compare": ("compare",),
    "tasks.find": ("find",),
    "tasks.sweep": ("sweep",),
    "tasks.tune": ("tune",),
    "values.advice": ("Advice", "Finding"),
    "values.candidates": ("Candidate", "Candidates", "Engine", "Knob"),
    "values.check": ("Check",),
    "values.comparison": ("Choice", "Compared", "Comparison", "Unfinished"),
    "values.environment": ("Environment", "Hardware"),
    "values.ids": ("AlgorithmId",),
    "values.kernels": ("Kernel",),
    "values.picks": ("Pick", "Picks", "Section"),
    "values.problem": ("Problem",),
    "values.recording": ("Convolution", "Recording", "Step", "Trial", "Unshaped"),
    "values.startup": ("Startup",),
    "values.sweep": ("Point", "Sweep"),
    "values.words": ("Basis", "Chosen", "KernelKind", "Status", "Verdict"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"convscope.{module}"), name)
        raise AttributeError(f"module 'convscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
