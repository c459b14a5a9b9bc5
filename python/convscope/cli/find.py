"""`convscope find`."""

from __future__ import annotations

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
    one_file,
)
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFlags


def find_command(
    flags: ProblemFlags,
    printing: Printing,
    file: File = None,
    problems: ProblemFile = None,
    algorithm: Annotated[
        list[str] | None, Option(help="Run only this one, listed or not. Repeatable.")
    ] = None,
    cold: Cold = False,
    time_limit: TimeLimit = 60.0,
    max_workspace: MaxWorkspace = None,
    hang_timeout: HangTimeout = 30.0,
    device: Device = None,
) -> None:
    """Run, check and time the algorithms for a problem."""
    from convscope.progress import progress
    from convscope.tasks.find import find
    from convscope.values.candidates import CandidateLists

    results = [
        find(
            job.problem,
            algorithms=[name for text in algorithm for name in text.split(",")]
            if algorithm
            else None,
            device=device,
            cold=cold,
            time_limit=time_limit,
            max_workspace=max_workspace,
            hang_timeout=hang_timeout,
        )
        for job in progress(
            flags.workload(one_file(file, problems), device == "cpu").jobs, "Finding"
        )
    ]
    printing.show(CandidateLists(results))
    raise Exit(0 if all(result.best for result in results) else 1)
