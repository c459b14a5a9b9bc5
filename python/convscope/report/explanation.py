"""Explains a recording that is already made."""

from __future__ import annotations

import os

from convscope.errors import InputError
from convscope.results.explanation import Explanation
from convscope.results.recording import Recording
from convscope.values.files import PathLike


def explain(recording: Recording | PathLike) -> Explanation:
    """Says why a recorded step takes as long as it does, and what to try.

    It takes a recording, its file, or a torch.profiler trace, and needs no GPU and no torch.
    Only a timed recording has a verdict and suggestions.
    """
    if isinstance(recording, str | os.PathLike):
        if os.fspath(recording).endswith(".py"):
            raise InputError(
                f"{recording} is a script, which the command `convscope explain` runs. In Python, "
                "give the recording of a `convscope.record(timed=True)` block, or a saved one."
            )
        recording = Recording.load(recording)
    if not isinstance(recording, Recording):
        raise InputError(f"explain takes a recording or its file, not {type(recording).__name__}.")
    return recording._explanation()
