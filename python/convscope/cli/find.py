"""`convscope find`."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from convscope.cli.options import TimeLimit, TimingOptions, each_until_interrupted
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
    timing: TimingOptions,
    algorithm: Annotated[
        list[str] | None, Option(help="Run only this one, listed or not. Repeatable.")
    ] = None,
    time_limit: TimeLimit = defaults.FIND_SECONDS,
) -> None:
    """Run, check and time the algorithms for a problem, or for a saved call."""
    from convscope.rows.fault import is_fault
    from convscope.tasks.find import find

    path = source.path
    wanted: list[Problem | Path]
    if not (path and is_fault(path)):
        wanted = [job.problem for job in flags.workload(path, timing.device).jobs]
    elif flags.given():
        raise InputError("A saved call is replayed as it ran, so it takes no flags for a problem.")
    else:
        wanted = [path]
    named = [name for text in algorithm for name in text.split(",")] if algorithm else None
    answer = functools.partial(find, algorithms=named, time_limit=time_limit, **vars(timing))
    found = each_until_interrupted(wanted, answer, "Finding")
    printing.show(found)
    raise Exit(0 if all(result.best for result in found.results) else 1)
