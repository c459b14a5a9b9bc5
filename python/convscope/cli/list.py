"""`convscope list`."""

from __future__ import annotations

import functools
from typing import Annotated

from typer import Option

from convscope.cli.options import Device, each_until_interrupted
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFile, ProblemFlags


def list_command(
    flags: ProblemFlags,
    printing: Printing,
    source: ProblemFile,
    gpu: Annotated[
        str | None, Option(help="Predict with no GPU, for h200 or a properties file.")
    ] = None,
    engines: Annotated[
        bool, Option("--engines", help="Also list every engine and its knob ranges.")
    ] = False,
    device: Device = None,
) -> None:
    """List the algorithms for a problem, without running them."""
    from convscope.tasks.candidates import candidates

    work = flags.workload(source.path, device)
    answer = functools.partial(candidates, gpu=gpu, engines=engines, device=device)
    printing.show(each_until_interrupted((job.problem for job in work.jobs), answer, "Listing"))
