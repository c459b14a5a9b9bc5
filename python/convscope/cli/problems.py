"""Commands that take problems: list, find, compare, sweep and profile."""

from __future__ import annotations

import shlex
import subprocess
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from convscope.cli.options import (
    Benchmark,
    Cold,
    Device,
    HangTimeout,
    MaxWorkspace,
    Output,
    Printing,
    ProblemFile,
    ProblemFlags,
    TimeLimit,
    check_output,
    one_file,
)
from convscope.errors import InputError

File = Annotated[Path | None, Argument(help="The same as --problems.")]


def list_command(
    flags: ProblemFlags,
    printing: Printing,
    file: File = None,
    problems: ProblemFile = None,
    gpu: Annotated[
        str | None, Option(help="Predict with no GPU, for h200 or a properties file.")
    ] = None,
    engines: Annotated[
        bool, Option("--engines", help="Also list every engine and its knob ranges.")
    ] = False,
    device: Device = None,
) -> None:
    """List the algorithms for a problem, without running them."""
    from convscope.features.listing import candidates
    from convscope.features.progress import progress
    from convscope.values.candidates import CandidateLists

    jobs = progress(flags.workload(one_file(file, problems), device == "cpu").jobs, "Listing")
    printing.show(
        CandidateLists(
            [candidates(job.problem, gpu=gpu, engines=engines, device=device) for job in jobs]
        )
    )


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
    from convscope.features.finding import find
    from convscope.features.progress import progress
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
    from convscope.features.comparing import compare

    check_output(output, file, problems)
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
    from convscope.features.sweeping import parse_variation, sweep
    from convscope.report.page import render
    from convscope.values.files import write_text

    check_output(output)
    check_output(plot)
    variations = dict(map(parse_variation, vary))
    if len(variations) < len(vary):
        raise InputError("Give each field one --vary, with all its values.")
    result = sweep(flags.problem(), variations, benchmark, device)
    if output:
        result.save(output)
    if plot:
        write_text(plot, render(result))
    printing.show(result)


def profile_command(
    flags: ProblemFlags,
    printing: Printing,
    algorithm: Annotated[
        str | None, Option(help="An id, or all. By default the heuristic's choice.")
    ] = None,
    kernels: Annotated[
        bool, Option("--kernels", help="Show its kernels and how near the GPU's limits it runs.")
    ] = False,
    ncu: Annotated[bool, Option("--ncu", help="Run under Nsight Compute.")] = False,
    sanitizer: Annotated[bool, Option("--sanitizer", help="Run under compute-sanitizer.")] = False,
    tool_args: Annotated[str, Option(help="More arguments for that tool, quoted as one.")] = "",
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
    """Run one problem in a standalone C++ program, or show its kernels."""
    from convscope.features import profiling
    from convscope.features.kernels import kernel_profiles
    from convscope.native import build, recipe

    if path:
        print(build.built(recipe.PROGRAM))
        return
    if kernels + ncu + sanitizer > 1:
        raise InputError("Choose one of --kernels, --ncu and --sanitizer.")
    tool = "ncu" if ncu else "compute-sanitizer" if sanitizer else None
    if tool and (printing.json or printing.csv):
        raise InputError(f"{tool} prints its own output, so --json and --csv do not apply.")
    if tool_args and not tool:
        raise InputError("--tool-args needs --ncu or --sanitizer.")
    if kernels:
        if cold or print_command:
            raise InputError("--cold and --print-command do not apply to --kernels.")
        printing.show(kernel_profiles(flags.problem(), algorithm, device))
        return
    command = profiling.profile_command(
        flags.problem(),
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
    finished = subprocess.run(command, stdout=subprocess.PIPE if printing.csv else None, text=True)
    if finished.stdout:
        print(profiling.as_csv(finished.stdout), end="")
    raise Exit(finished.returncode if finished.returncode in (0, 2) else 1)
