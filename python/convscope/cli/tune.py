"""`convscope tune`."""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from convscope.cli.options import Device, MaxWorkspace, check_output
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFile, ProblemFlags, Problems
from convscope.errors import InputError
from convscope.progress import say
from convscope.values import defaults

if TYPE_CHECKING:
    from convscope.results.recording import Recording

MODEL_FLAGS = {"input", "dtype", "layout", "deterministic", "allow_tf32", "pass_"}


def _model_problems(spec: str, flags: ProblemFlags, device: str | None) -> Recording:
    from convscope.bench.client import device_index
    from convscope.tasks import models
    from convscope.tasks.model_apart import observe_before_timing
    from convscope.values.problem import ELEMENT_BYTES, LAYOUTS, choice, whole_numbers

    if extra := set(flags.given()) - MODEL_FLAGS:
        raise InputError(f"--{min(extra).replace('_', '-')} does not apply to a model.")
    setup = models.Setup(
        input=whole_numbers("input", flags.input or defaults.MODEL_INPUT, 1),
        dtype=choice("dtype", flags.dtype or "float32", tuple(ELEMENT_BYTES)),
        layout=choice("layout", flags.layout or "contiguous", LAYOUTS),
        training=choice("pass", flags.pass_ or "all", ("forward", "all")) == "all",
        deterministic=flags.deterministic,
        allow_tf32=not flags.no_tf32,
    )
    with contextlib.redirect_stdout(sys.stderr):
        return observe_before_timing(spec, setup, device_index(device))


def tune_command(
    flags: ProblemFlags,
    printing: Printing,
    source: Annotated[
        str | None,
        Argument(help="A recording, a problem file, or a model such as torchvision:resnet50."),
    ] = None,
    problems: Problems = None,
    output: Annotated[
        Path, Option("--output", "-o", help="The picks file: merged into, and resumed from.")
    ] = Path("picks.json"),
    budget: Annotated[float | None, Option(help="Seconds for the whole tune.")] = None,
    effort: Annotated[
        str, Option(help="normal; high: every listed and runtime-compiled engine; max: knobs too.")
    ] = defaults.EFFORT,
    max_workspace: MaxWorkspace = None,
    cudnn_only: Annotated[bool, Option("--cudnn-only", help="Leave other routes out.")] = False,
    allow_nan_spread: Annotated[
        bool, Option("--allow-nan-spread", help="Admit FFT and other routes that spread a NaN.")
    ] = False,
    cuda_graphs: Annotated[bool, Option("--cuda-graphs", help="Count device time alone.")] = False,
    eager_only: Annotated[
        bool, Option("--eager-only", help="Leave out the forms that compiled code will ask for.")
    ] = False,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Give a sample the same bits in any batch.")
    ] = False,
    max_batch: Annotated[
        int | None, Option(help="The largest batch to test that for; usually 64.")
    ] = None,
    freeze: Annotated[
        bool, Option("--freeze", help="Time nothing: keep the recording's own picks.")
    ] = False,
    device: Device = None,
) -> None:
    """Find the fastest algorithm for each problem, and save the picks."""
    from convscope.native import ranks
    from convscope.picks.file import Picks, PicksWarning
    from convscope.results.recording import Recording
    from convscope.tasks.tune import tune

    file = ProblemFile(Path(source) if source else None, problems).path
    check_output(output, "picks", file)
    warnings.simplefilter("ignore", PicksWarning)  # the table has them
    if freeze:
        if batch_invariant or max_batch is not None:
            raise InputError("--freeze tests nothing, so its picks cannot be batch-invariant.")
        if file is None:
            raise InputError("--freeze needs a recording.")
        picks = Picks.from_recording(Recording.load(file))
        picks.save(output)
    else:
        is_model = source and ":" in source and not os.path.exists(source)
        work = (
            _model_problems(source, flags, device)
            if source and is_model
            else flags.workload(file, device, may_be_empty=ranks.torchrun_rank() is not None)
        )
        with ranks.process_group_if_launched():
            picks = tune(
                work,
                output=output,
                budget=budget,
                effort=effort,
                max_workspace=max_workspace,
                routes=not cudnn_only,
                allow_nan_spread=allow_nan_spread,
                cuda_graphs=cuda_graphs,
                eager_only=eager_only,
                batch_invariant=batch_invariant,
                max_batch=max_batch,
                device=device,
            )
    if not ranks.torchrun_rank():
        printing.show(picks)
        if printing.json or printing.csv:
            for note in filter(None, [*picks.notes, picks.account]):
                say(note)
        if len(picks):
            say(f"the picks are in {output}")
    raise Exit(0 if len(picks) else 1)
