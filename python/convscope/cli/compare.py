"""`convscope compare`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from convscope.cli.options import TimeLimit, TimingOptions, check_output
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFile, ProblemFlags
from convscope.values import defaults


def compare_command(
    flags: ProblemFlags,
    printing: Printing,
    source: ProblemFile,
    timing: TimingOptions,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Saved as it goes, and resumed if unfinished.")
    ] = None,
    budget: Annotated[
        float | None, Option(help="Seconds. The heaviest problems go first; none starts later.")
    ] = None,
    repeat: Annotated[int, Option(help="Run PyTorch's autotuner this many times.")] = 1,
    time_limit: TimeLimit = defaults.COMPARE_SECONDS,
) -> None:
    """Time PyTorch's picks beside cuDNN's and the fastest."""
    from convscope.tasks.compare import compare

    check_output(output, "comparison", source.path)
    comparison = compare(
        flags.workload(source.path, timing.device),
        repeat=repeat,
        time_limit=time_limit,
        budget=budget,
        output=output,
        follow=True,
        **vars(timing),
    )
    printing.show(comparison)
    raise Exit(0 if all(result.time_us("fastest") for result in comparison) else 1)
