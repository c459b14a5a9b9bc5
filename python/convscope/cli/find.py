"""`convscope find`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from convscope.cli.options import (
    Cold,
    Device,
    HangTimeout,
    MaxWorkspace,
    TimeLimit,
    each_until_interrupted,
)
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFile, ProblemFlags
from convscope.errors import InputError
from convscope.values import defaults

if TYPE_CHECKING:
    from convscope.values.problem import Problem


def find_command(
    flags: ProblemFlags,
    printing: Printing,
    source: ProblemFile,
    algorithm: Annotated[
        list[str] | None, Option(help="Run only this one, listed or not. Repeatable.")
    ] = None,
    cold: Cold = False,
    time_limit: TimeLimit = defaults.FIND_SECONDS,
    max_workspace: MaxWorkspace = None,
    hang_timeout: HangTimeout = defaults.HANG_SECONDS,
    device: Device = None,
) -> None:
    """Run, check and time the algorithms for a problem, or for a saved call."""
    from convscope.rows.fault import is_fault
    from convscope.tasks.find import find

    path = source.path
    if path and is_fault(path) and flags.given():
        raise InputError("A saved call is replayed as it ran, so it takes no flags for a problem.")
    wanted: list[Problem | Path] = (
        [path]
        if path and is_fault(path)
        else [j.problem for j in flags.workload(path, device).jobs]
    )
    answer = functools.partial(
        find,
        algorithms=[name for text in algorithm for name in text.split(",")] if algorithm else None,
        device=device,
        cold=cold,
        time_limit=time_limit,
        max_workspace=max_workspace,
        hang_timeout=hang_timeout,
    )
    found = each_until_interrupted(wanted, answer, "Finding")
    printing.show(found)
    raise Exit(0 if all(result.best for result in found.results) else 1)
