"""`convscope run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from convscope.cli.options import Follow, check_output
from convscope.cli.rule_options import RuleOptions
from convscope.errors import InputError
from convscope.values import defaults

FollowCalls = Annotated[bool, Option("--follow-calls", help="Print every call.")]
Module = Annotated[bool, Option("-m", help="Run a module, as python -m does.")]
Warmup = Annotated[
    int | None,
    Option(help=f"Steps before the profiler starts; {defaults.WARMUP_STEPS} unless given."),
]


def run_command(
    context: Context,
    script: Annotated[
        str, Argument(help="The script or program, or with -m the module. Its arguments follow it.")
    ],
    *,
    module: Module = False,
    output: Annotated[
        Path, Option("--output", "-o", help="The recording. Each rank gets its own.")
    ] = Path("convscope.json"),
    time: Annotated[bool, Option("--time", help="Give each row its GPU time and kernels.")] = False,
    warmup: Warmup = None,
    check: Annotated[bool, Option("--check", help="Hold each real result to float64.")] = False,
    save_fault: Annotated[
        Path | None, Option(metavar="FOLDER", help="Save the first wrong call. It slows the job.")
    ] = None,
    fail_on_wrong: Annotated[
        bool, Option("--fail-on-wrong", help="Exit 1 at the end if a result was wrong.")
    ] = False,
    follow: Follow = False,
    follow_calls: FollowCalls = False,
    steps: Annotated[
        int | None, Option(help="Stop recording after this many steps. The job goes on.")
    ] = None,
    seconds: Annotated[
        float | None, Option(help="Likewise, in seconds from the first convolution.")
    ] = None,
    nvtx: Annotated[bool, Option("--nvtx", help="Label convolutions for profilers.")] = False,
    rules: RuleOptions,
    auto: Annotated[
        bool, Option("--auto", help="Apply cached picks, and tune between steps.")
    ] = False,
    auto_share: Annotated[
        float | None,
        Option(help=f"Of the job's time, for tuning; {defaults.AUTO_SHARE} unless given."),
    ] = None,
    library: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="For a program on another libtorch: see build --library."),
    ] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print no table at the end.")] = False,
) -> None:
    """Run a script or a libtorch program unchanged, and record its convolutions."""
    from convscope.blocks.fault_folder import checked_folder
    from convscope.launch import rank_files
    from convscope.launch.program import Program, launch_program
    from convscope.launch.request import Request
    from convscope.launch.script import Target, launch
    from convscope.native import ranks
    from convscope.values.units import checked_share

    if warmup is not None and not time:
        raise InputError("--warmup needs --time.")
    if warmup is not None and steps is not None and warmup >= steps:
        raise InputError(f"--warmup {warmup} leaves none of --steps {steps} to time.")
    if (save_fault or fail_on_wrong) and not check:
        raise InputError("--save-fault and --fail-on-wrong need --check.")
    if auto_share is not None and not auto:
        raise InputError("--auto-share needs --auto.")
    if auto and time:
        raise InputError(
            "--auto's pauses would count in --time's steps. To time its picks, export them with "
            "`convscope cache --export picks.json` and give --picks picks.json --nearby."
        )
    share = checked_share("--auto-share", defaults.AUTO_SHARE if auto_share is None else auto_share)
    own_output = rank_files.path_for(output, ranks.launched_rank())
    check_output(own_output, "recording", Path(script), rules.picks, rules.problems)
    request = Request(
        output=str(output.absolute()),
        output_label=str(output),
        quiet=quiet,
        follow="calls" if follow_calls else follow,
        steps=steps,
        seconds=seconds,
        nvtx=nvtx,
        timed=time,
        check=check,
        save_fault=str(checked_folder(save_fault)) if save_fault else None,
        fail_on_wrong=fail_on_wrong,
        auto_share=share if auto else None,
        warmup=defaults.WARMUP_STEPS if warmup is None else warmup,
    )
    if not module and (program := Program.named(script)):
        launch_program(program, [script, *context.args], rules.added_to(request), library)
    if library:
        raise InputError("--library is for a program that links libtorch.")
    target = Target(name=script, is_module=module, arguments=tuple(context.args))
    launch(target, rules.added_to(request))
