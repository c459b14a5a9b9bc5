"""`convscope advise`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from convscope.cli.options import Device
from convscope.cli.printing import Printing
from convscope.values import defaults


def advise_command(
    recording: Annotated[Path, Argument(help="A recording, best of ten steps or more.")],
    printing: Printing,
    budget: Annotated[
        float, Option(help="Seconds; past them a sample stands for the rest.")
    ] = defaults.ADVISE_SECONDS,
    device: Device = None,
) -> None:
    """Measure each change that explain only bounds."""
    from convscope.advice.advise import advise

    printing.show(advise(recording, budget=budget, device=device))
