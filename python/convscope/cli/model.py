"""`convscope model`."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated

from typer import Argument, Option

from convscope.cli.options import Benchmark, Device, Follow, Output, check_output
from convscope.cli.printing import Printing
from convscope.values import defaults


def model_command(
    spec: Annotated[
        str,
        Argument(metavar="MODEL", help="torchvision:NAME, timm:NAME or package.module:factory."),
    ],
    printing: Printing,
    input: Annotated[
        str, Option(metavar="N,C,H,W", help="The input's shape.")
    ] = defaults.MODEL_INPUT,
    dtype: Annotated[str, Option(help="float16 and bfloat16 run under autocast.")] = "float32",
    layout: Annotated[str, Option(help="contiguous or channels_last.")] = "contiguous",
    inference: Annotated[bool, Option("--inference", help="Forward only, in eval mode.")] = False,
    benchmark: Benchmark = False,
    deterministic: Annotated[bool, Option("--deterministic")] = False,
    no_tf32: Annotated[bool, Option("--no-tf32")] = False,
    steps: Annotated[int, Option(min=1)] = 1,
    follow: Follow = False,
    compare: Annotated[
        bool, Option("--compare", help="Also compare each problem, if there is a GPU.")
    ] = False,
    gpu: Annotated[
        str | None,
        Option(help="Predict for h200, or a properties file. The default with no GPU is h200."),
    ] = None,
    output: Output = None,
    device: Device = None,
) -> None:
    """Record a model by name; with no GPU, predict its algorithms."""
    from convscope.values.problem import ELEMENT_BYTES, LAYOUTS, choice, whole_numbers

    shape = whole_numbers("input", input, 1)
    dtype, layout = choice("dtype", dtype, tuple(ELEMENT_BYTES)), choice("layout", layout, LAYOUTS)
    check_output(output, "recording")

    import torch

    from convscope.bench.client import device_index
    from convscope.native.toolchain import toolchain
    from convscope.tasks import compare as comparing
    from convscope.tasks import models
    from convscope.tasks.model_apart import observe_before_timing
    from convscope.values.words import Basis

    toolchain()
    setup = models.Setup(
        input=shape,
        dtype=dtype,
        layout=layout,
        training=not inference,
        benchmark=benchmark,
        deterministic=deterministic,
        allow_tf32=not no_tf32,
        steps=steps,
    )
    with contextlib.redirect_stdout(sys.stderr):  # a model may print, and stdout is the result's
        if gpu is None and (device or torch.cuda.is_available()):
            observe = observe_before_timing if compare else models.observe_model
            recording = observe(spec, setup, device_index(device), follow)
        else:
            recording = models.predict_model(spec, setup, gpu or defaults.PREDICTED_GPU)
            if gpu is None:
                recording.notes.append("No GPU was found, so this is a prediction.")
            if compare:
                recording.notes.append("Comparing needs a GPU, and was left out.")
    if output:
        recording.save(output)
    compare &= recording.basis == Basis.OBSERVED
    if not (compare and (printing.json or printing.csv)):
        printing.show(recording)
    if compare:
        sys.stdout.flush()
        torch.cuda.empty_cache()
        printing.show(comparing.compare(recording, device=device))
