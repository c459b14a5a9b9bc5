"""`convscope doctor`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from convscope.cli.options import Device
from convscope.cli.printing import Printing


def doctor_command(
    printing: Printing,
    save_gpu: Annotated[
        Path | None, Option(help="Only save this GPU's properties, for --gpu elsewhere.")
    ] = None,
    device: Device = None,
) -> None:
    """Check torch, cuDNN and the compiler, and test convscope on this GPU."""
    from convscope.tasks import doctor
    from convscope.tasks.gpu_properties import save_properties

    if save_gpu:
        save_properties(save_gpu, device)
        return
    diagnosis = doctor.diagnose(device)
    printing.show(diagnosis)
    raise Exit(0 if diagnosis.healthy else 1)
