"""`convscope compare`."""

from __future__ import annotations

from typing import Annotated

from typer import Exit, Option

from convscope.cli.options import (
    Cold,
    Device,
    File,
    HangTimeout,
    MaxWorkspace,
    Output,
    ProblemFile,
    TimeLimit,
    check_output,
    one_file,
)
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFlags


def compare_command(
    flags: ProblemFlags,
    printing: Printing,
    file: File = None,
    problems: ProblemFile = None,
    output: Output = None,
    repeat: Annotated[int, Option(help="Run PyTorch's autotuner this many times.")] = 1,
    cold: Cold = False,
    time_limit: TimeLimit = 30.0,
    max_workspace: MaxWorkspace = None,
    hang_timeout: HangTimeout = 30.0,
    device: Device = None,
) -> None:
    """Time PyTorch's picks beside cuDNN's and the fastest."""
    from convscope.tasks.compare import compare

    check_output(output, "comparison", file, problems)
    comparison = compare(
        flags.workload(one_file(file, problems), device == "cpu"),
        device=device,
        repeat=repeat,
        cold=cold,
        time_limit=time_limit,
        max_workspace=max_workspace,
        hang_timeout=hang_timeout,
    )
    if output:
        comparison.save(output)
    printing.show(comparison)
    raise Exit(0 if all(result.time_us("fastest") for result in comparison) else 1)
