"""`convscope sweep`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from convscope.cli.options import Benchmark, Device, Output, check_output
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFlags
from convscope.errors import InputError


def sweep_command(
    flags: ProblemFlags,
    printing: Printing,
    vary: Annotated[
        list[str],
        Option(
            metavar="FIELD=VALUES",
            help="Such as kernel=1,3,5 or batch=8:64:8. Fields: batch, channels, in_channels, "
            "out_channels, size, kernel, and a problem's own. Repeatable.",
        ),
    ],
    benchmark: Benchmark = False,
    output: Output = None,
    plot: Annotated[Path | None, Option(help="Write an HTML page with a plot.")] = None,
    device: Device = None,
) -> None:
    """Show how PyTorch's pick and its time change with a problem's fields."""
    from convscope.results.sweep import Sweep
    from convscope.tasks.sweep import sweep
    from convscope.values.table import Interrupted

    check_output(output, "sweep")
    check_output(plot, "page")
    if output and plot and os.path.realpath(output) == os.path.realpath(plot):
        raise InputError("-o and --plot need two different files.")
    variations = {name: values for name, _, values in (text.partition("=") for text in vary)}
    if len(variations) < len(vary):
        raise InputError("Give each field one --vary, with all its values.")

    def save(result: Sweep) -> None:
        if output:
            result.save(output)
        if plot:
            result.to_html(plot)

    try:
        result = sweep(flags.problem(), variations, benchmark=benchmark, device=device)
    except Interrupted as interruption:
        if isinstance(interruption.finished, Sweep) and interruption.finished.points:
            save(interruption.finished)
        raise
    save(result)
    printing.show(result)
