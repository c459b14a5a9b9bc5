"""`convscope run`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from convscope.cli.options import Follow, MaxWorkspace, check_output
from convscope.errors import InputError

if TYPE_CHECKING:
    from convscope.live.request import RuleRequest

FollowCalls = Annotated[bool, Option("--follow-calls", help="Print every call.")]


def _rule(text: str, scope: RuleRequest) -> RuleRequest:
    """`ALGORITHM[@LAYERS[@PASSES]]`. A part that is left out comes from --layers or --passes."""
    algorithm, layers, passes = [*text.split("@", 2), "", ""][:3]
    return replace(
        scope,
        algorithm=algorithm,
        layers=(layers,) if layers else scope.layers,
        passes=passes or scope.passes,
    )


def run_command(
    context: Context,
    script: Annotated[
        str, Argument(help="The script, or with -m the module. Its own arguments follow it.")
    ],
    module: Annotated[bool, Option("-m", help="Run a module, as python -m does.")] = False,
    output: Annotated[
        Path, Option("--output", "-o", help="The recording. Each rank gets its own.")
    ] = Path("convscope.json"),
    follow: Follow = False,
    follow_calls: FollowCalls = False,
    steps: Annotated[
        int | None, Option(help="Stop recording after this many steps. The job goes on.")
    ] = None,
    seconds: Annotated[
        float | None, Option(help="Likewise, in seconds from the first convolution.")
    ] = None,
    nvtx: Annotated[bool, Option("--nvtx", help="Label convolutions for profilers.")] = False,
    force: Annotated[
        list[str] | None,
        Option(metavar="ALGORITHM[@LAYERS[@PASSES]]", help="Repeatable; the last wins."),
    ] = None,
    ban: Annotated[
        list[str] | None, Option(metavar="ALGORITHM[@LAYERS[@PASSES]]", help="Repeatable.")
    ] = None,
    max_workspace: MaxWorkspace = None,
    layers: Annotated[
        list[str] | None, Option(help="A glob on layer names, for the three above.")
    ] = None,
    passes: Annotated[
        str | None, Option("--passes", "--pass", help="Their passes, separated by commas.")
    ] = None,
    problems: Annotated[Path | None, Option(help="A file of the problems that they cover.")] = None,
    fallback: Annotated[
        bool, Option("--fallback", help="Let PyTorch pick where they cannot be kept.")
    ] = False,
    picks: Annotated[Path | None, Option(help="Apply this picks file.")] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on a problem that has no pick.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print no table at the end.")] = False,
) -> None:
    """Run a script unchanged, and record its convolutions."""
    from convscope.live import ranks
    from convscope.live.launch import Target, launch
    from convscope.live.request import Request, RuleRequest

    if (layers or passes or problems or fallback) and not (force or ban or max_workspace):
        raise InputError(
            "--layers, --passes, --problems and --fallback need --force, --ban or --max-workspace."
        )
    if strict and not picks:
        raise InputError("--strict needs --picks.")
    output = ranks.path_for_rank(output)
    check_output(output, "recording", Path(script), picks, problems)

    scope = RuleRequest(
        layers=tuple(layers) if layers else None,
        passes=passes,
        problems=str(problems.absolute()) if problems else None,
        fallback=fallback,
    )
    bans = [_rule(text, scope) for text in ban or ()]
    if max_workspace:
        bans.insert(0, replace(scope, max_workspace=max_workspace))
    request = Request(
        output=str(output.absolute()),
        output_label=str(output),
        quiet=quiet,
        follow="calls" if follow_calls else follow,
        steps=steps,
        seconds=seconds,
        nvtx=nvtx,
        picks=str(picks.absolute()) if picks else None,
        strict=strict,
        bans=tuple(bans),
        forces=tuple(_rule(text, scope) for text in force or ()),
    )
    launch(Target(name=script, is_module=module, arguments=tuple(context.args)), request)
