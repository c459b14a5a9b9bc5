"""`convscope profile`."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from convscope.cli.options import Cold, Device
from convscope.cli.printing import Printing
from convscope.cli.problem_flags import ProblemFlags
from convscope.errors import InputError
from convscope.progress import say


def profile_command(
    flags: ProblemFlags,
    printing: Printing,
    file: Annotated[
        Path | None, Argument(help="A recording or a trace, in place of --input and --weight.")
    ] = None,
    layer: Annotated[
        str | None, Option(help="Its layer to run. The heaviest pass is taken, or that of --pass.")
    ] = None,
    algorithm: Annotated[
        str | None, Option(help="An id, or all. By default the recorded one, or the heuristic's.")
    ] = None,
    kernels: Annotated[
        bool, Option("--kernels", help="Show its kernels and how near the GPU's limits it runs.")
    ] = False,
    ncu: Annotated[bool, Option("--ncu", help="Run under Nsight Compute.")] = False,
    sanitizer: Annotated[bool, Option("--sanitizer", help="Run under compute-sanitizer.")] = False,
    tool_args: Annotated[str, Option(help="More arguments for that tool, quoted as one.")] = "",
    export: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Write a cuDNN reproducer that needs no convscope or torch."),
    ] = None,
    iterations: Annotated[int, Option(min=1, max=10**6, help="Launches that a profiler sees.")] = 1,
    cold: Cold = False,
    path: Annotated[
        bool, Option("--path", help="Only build the program and print its path.")
    ] = False,
    print_command: Annotated[
        bool, Option("--print-command", help="Print the command instead of running it.")
    ] = False,
    device: Device = None,
) -> None:
    """Run one algorithm under NVIDIA's tools, show its kernels, or export a reproducer."""
    from convscope.native import build, recipe
    from convscope.tasks import profile as profiling
    from convscope.tasks.export import export as write_reproducer
    from convscope.tasks.kernels import kernel_profiles

    if path:
        print(build.built(recipe.PROGRAM))
        return
    if kernels + ncu + sanitizer + bool(export) > 1:
        raise InputError("Choose one of --kernels, --ncu, --sanitizer and --export.")
    if export and (cold or print_command or printing.json or printing.csv or iterations > 1):
        raise InputError("--export only writes a folder, so the options for a run do not apply.")
    tool = "ncu" if ncu else "compute-sanitizer" if sanitizer else None
    if tool and (printing.json or printing.csv):
        raise InputError(f"{tool} prints its own output, so --json and --csv do not apply.")
    if tool_args and not tool:
        raise InputError("--tool-args needs --ncu or --sanitizer.")
    if kernels and (cold or print_command):
        raise InputError("--cold and --print-command do not apply to --kernels.")
    if layer is not None and file is None:
        raise InputError("--layer needs a recording: convscope profile run.json --layer NAME.")
    seen_on = None
    if file is None:
        problem = flags.problem()
    else:
        work = flags.workload(file, device)
        problem, recorded = profiling.problem_of_layer(work, layer)
        if algorithm is None and recorded:
            if export:
                algorithm, seen_on = recorded, work.observed_on
            elif profiling.recorded_here(work, device):
                algorithm = recorded
        if not export:
            say(f"profiling {problem}, with {algorithm or 'the heuristic pick'}")
    if export:
        exact = write_reproducer(export, problem, algorithm, device=device, seen_on=seen_on)
        print(f"Wrote {exact} on {problem}. To build and run it:")
        print(f"  make -C {shlex.quote(str(export))} run")
        return
    if kernels:
        printing.show(kernel_profiles(problem, algorithm, device))
        return
    command = profiling.command_for(
        problem,
        algorithm,
        tool=tool,
        tool_arguments=tool_args,
        iterations=iterations,
        device=device,
        cold=cold,
        as_json=printing.json or printing.csv,
    )
    if print_command:
        print(shlex.join(command))
        return
    finished = profiling.run_program(command, device, capture=printing.csv)
    if finished.stdout:
        print(profiling.as_csv(finished.stdout), end="")
    raise Exit(finished.returncode if finished.returncode in (0, 2) else 1)
