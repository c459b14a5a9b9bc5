"""How to keep a job from the algorithms that gave it wrong results."""

from __future__ import annotations

import glob
import json
import shlex
from collections.abc import Iterable
from typing import Any

from convscope.rows.commands import problem_flags
from convscope.rows.row import Convolution
from convscope.values.problem import Problem
from convscope.values.words import Chosen, Note

# An errata file takes the place of PyTorch's own bans for 3-D, so it must repeat them.
PYTORCHS_OWN_RULES = (("ConvBwdData", 23, 0, -1), ("ConvFwd", 23, 90800, 91500))


def _operation(problem: Problem) -> str:
    """cuDNN's name for it. A transposed layer's two data passes trade places."""
    if problem.pass_ == "backward_filter":
        return "ConvBwdFilter"
    return "ConvFwd" if (problem.pass_ == "forward") != problem.transposed else "ConvBwdData"


def rule_for(algorithm: str, row: Convolution, *, every_pass: bool = False) -> str:
    """For --force or --ban, in this row's layer. A row with no name stands for every layer."""
    layer = glob.escape(row.layer or "").replace("@", "?")
    return f"{algorithm}@{layer}".rstrip("@") if every_pass else f"{algorithm}@{layer}@{row.pass_}"


def _ban(row: Convolution) -> str | None:
    """A whole engine, since a fault seldom keeps to one setting of its knobs."""
    if row.algorithm and (row.algorithm.is_cudnn or row.algorithm.route):
        return f"{row.algorithm.without_inner.without_knobs}@@{row.pass_}"
    if row.device == "cpu" or not row.algorithm or not row.cudnn_enabled:
        return None
    return rule_for(row.algorithm, row)


def ban_of_varying(row: Convolution) -> str | None:
    """For a row whose results vary, in its layer alone. cuDNN does not always say that they may."""
    if not row.algorithm or not _ban(row):
        return None
    if Note.NONDETERMINISTIC in row.notes:
        return rule_for(Note.NONDETERMINISTIC, row)
    return rule_for(row.algorithm.without_inner.without_knobs, row)


def errata(rows: Iterable[Convolution]) -> str | None:
    """For CUDNN_ERRATA_JSON_FILE. None unless one of cuDNN's engines ran a row."""
    found = {
        (_operation(row.problem), row.algorithm.engine, 0, -1): None
        for row in rows
        if row.algorithm and row.algorithm.engine is not None
    }
    rules: list[dict[str, Any]] = [
        {
            "rule_id": f"{operation}_eng{engine}",
            "operation": operation,
            "engine": engine,
            "cudnn_version_start": start,
            "cudnn_version_end": end,
        }
        for operation, engine, start, end in found | dict.fromkeys(PYTORCHS_OWN_RULES)
    ]
    return json.dumps({"version": 1, "rules": rules}) if found else None


def workarounds(rows: list[Convolution]) -> list[str]:
    """Paragraphs, in which whatever is to be copied stands alone."""
    lines = []
    if any(row.chosen == Chosen.FORCED for row in rows):
        lines.append("It was forced. Take that away too, since a force overrules a ban around it.")
    if bans := list(dict.fromkeys(filter(None, map(_ban, rows)))):
        lines.append("To avoid it, give `convscope run` this:")
        lines += [f"  --ban {shlex.quote(ban)}" for ban in bans]
    if text := errata(rows):
        lines += [
            "Or, with no convscope installed, save this as errata.json and set "
            "CUDNN_ERRATA_JSON_FILE to its path. Engine 23 is in it since the file replaces "
            "PyTorch's own bans.",
            f"  {text}",
        ]
    if row := next((row for row in rows if not _ban(row)), None):
        device = ["--device", "cpu"] if row.device == "cpu" else []
        lines += [
            "PyTorch has nothing else to run in its place. This shows what is right, for --force:",
            "  " + shlex.join(["convscope", "find", *problem_flags(row.problem), *device]),
        ]
    return lines
