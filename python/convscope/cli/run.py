"""`convscope run`."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Option

from convscope.cli.options import (
    Follow,
    MaxWorkspace,
    check_output,
)
from convscope.errors import InputError

if TYPE_CHECKING:
    from convscope.live.saver import Saver


MOST_ROWS_AT_EXIT = 400


FollowCalls = Annotated[bool, Option("--follow-calls", help="Print every call.")]


def _split_rule(
    text: str, layers: list[str] | None, passes: str | None
) -> tuple[str, list[str] | None, str | None]:
    """`ALGORITHM[@LAYERS[@PASSES]]`. A part that is left out comes from --layers or --passes."""
    algorithm, own_layers, own_passes = [*text.split("@", 2), "", ""][:3]
    return algorithm, [own_layers] if own_layers else layers, own_passes or passes


def _report_at_exit(saver: Saver, output: Path, quiet: bool, owner: int) -> None:
    if os.getpid() != owner:
        return
    recording = saver.finish()
    with contextlib.suppress(OSError, ValueError):  # the script may have closed stderr
        if not quiet and len(recording) <= MOST_ROWS_AT_EXIT:
            print(recording, file=sys.stderr)
        if not recording.convolutions:
            print(
                "convscope: no convolution ran in this process; child processes are left alone.",
                file=sys.stderr,
            )
        elif saver.saved:
            print(f"convscope: saved {len(recording)} rows to {output}", file=sys.stderr)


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
) -> Callable[[], int]:
    """Run a script unchanged, and record its convolutions."""
    from convscope.live import ranks, rules
    from convscope.live.recorder import Recorder
    from convscope.live.saver import Saver
    from convscope.live.script import check_target, run_script, wait_for_threads

    if (layers or passes or problems or fallback) and not (force or ban or max_workspace):
        raise InputError(
            "--layers, --passes, --problems and --fallback need --force, --ban or --max-workspace."
        )
    if strict and not picks:
        raise InputError("--strict needs --picks.")
    check_target(script, module)
    output = ranks.path_for_rank(output)
    check_output(output, "recording", Path(script), picks, problems)

    blocks = contextlib.ExitStack()
    if picks:
        blocks.enter_context(rules.apply(picks, strict=strict))
    if max_workspace:
        blocks.enter_context(
            rules.ban(
                max_workspace=max_workspace,
                layers=layers,
                passes=passes,
                problems=problems,
                fallback=fallback,
            )
        )
    for block, texts in ((rules.ban, ban), (rules.force, force)):
        for text in texts or ():
            algorithm, own_layers, own_passes = _split_rule(text, layers, passes)
            blocks.enter_context(
                block(
                    algorithm,
                    layers=own_layers,
                    passes=own_passes,
                    problems=problems,
                    fallback=fallback,
                )
            )
    recorder = Recorder(None, "calls" if follow_calls else follow, steps, seconds, nvtx)
    saver = Saver(recorder, output)

    def run() -> int:
        owner = os.getpid()
        # Registered first, so it runs last: after the script's threads and its own exit handlers.
        atexit.register(_report_at_exit, saver, output, quiet or bool(ranks.launched_rank()), owner)
        recorder.native.open()
        saver.start()
        status = run_script(script, context.args, module)
        if status == 0 and os.getpid() == owner:
            wait_for_threads()
            blocks.close()  # raises if a layer pattern matched nothing
        else:
            atexit.register(blocks.pop_all)  # keeps them open, and so unjudged, to the end
        return status

    return run
