"""`convscope find`."""

from __future__ import annotations

import functools
from typing import Annotated

from typer import Exit, Option

from convscope.cli.options import (
    Cold,
    Device,
    File,
    HangTimeout,
    MaxWorkspace,
    ProblemFile,
    TimeLimit,
    each_until_interrupted,
    one_file,
)
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFlags
from convscope.values import defaults


def find_command(
    flags: ProblemFlags,
    printing: Printing,
    file: File = None,
    problems: ProblemFile = None,
    algorithm: Annotated[
        list[str] | None, Option(help="Run only this one, listed or not. Repeatable.")
    ] = None,
    cold: Cold = False,
    time_limit: TimeLimit = defaults.FIND_SECONDS,
    max_workspace: MaxWorkspace = None,
    hang_timeout: HangTimeout = defaults.HANG_SECONDS,
    device: Device = None,
) -> None:
    """Run, check and time the algorithms for a problem."""
    from convscope.tasks.find import find

    work = flags.workload(one_file(file, problems), device)
    answer = functools.partial(
        find,
        algorithms=[name for text in algorithm for name in text.split(",")] if algorithm else None,
        device=device,
        cold=cold,
        time_limit=time_limit,
        max_workspace=max_workspace,
        hang_timeout=hang_timeout,
    )
    found = each_until_interrupted((job.problem for job in work.jobs), answer, "Finding")
    printing.show(found)
    raise Exit(0 if all(result.best for result in found.results) else 1)
