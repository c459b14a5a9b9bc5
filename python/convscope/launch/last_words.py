"""What `run` says at the end, of a script and of a program alike."""

from __future__ import annotations

import os
import shlex

from convscope.results.recording import Recording
from convscope.values.table import View
from convscope.values.words import Verdict

STDERR = 2


def table_view(label: str) -> View:
    """`label` is the recording's path, as the user would type it."""
    report = shlex.join(["convscope", "report", label, "--top", "all"])
    return View(fit=os.isatty(STDERR), how_to_see_all=f"`{report}` prints them all.")


def checks_failure(recordings: list[Recording]) -> str | None:
    """Under --fail-on-wrong."""
    checks = [row.check for recording in recordings for row in recording if row.check]
    if any(check.verdict == Verdict.WRONG for check in checks):
        return "convscope: a result was wrong, and --fail-on-wrong was given."
    if not checks and any(map(len, recordings)):
        return "convscope: no result could be checked, and --fail-on-wrong was given."
    return None
