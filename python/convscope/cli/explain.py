"""`convscope explain`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from convscope.cli.options import check_output
from convscope.cli.printing import top_count
from convscope.cli.rule_options import RuleOptions
from convscope.cli.run import Module, Warmup
from convscope.errors import InputError
from convscope.values import defaults

SAVED_SUFFIXES = (".json", ".gz")
TRAILING = re.compile(r"(?:(?P<json>--json) |--top[ =](?P<top>\S+) )*")


def _is_saved(name: str) -> bool:
    """A recording or a trace, and so no script."""
    from convscope.traces.stream import is_trace

    path = Path(name)
    return path.suffix.lower() in SAVED_SUFFIXES or (
        path.suffix != ".py" and path.is_file() and is_trace(path)
    )


def explain_command(
    context: Context,
    script: Annotated[
        str,
        Argument(help="A script with its own arguments after it, a recording, or a trace."),
    ],
    *,
    module: Module = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Save the recording. Each rank gets its own.")
    ] = None,
    json: Annotated[
        bool, Option("--json", help="Print only JSON. The script's output goes to stderr.")
    ] = False,
    top: Annotated[
        str | None, Option(metavar="N|all", help="Groups of layers to print, however long that is.")
    ] = None,
    warmup: Warmup = None,
    keep_going: Annotated[
        bool, Option("--keep-going", help="Let the script run to its end.")
    ] = False,
    seconds: Annotated[
        float | None, Option(help="End the script after this long, timed or not.")
    ] = None,
    channels_last: Annotated[
        bool, Option("--channels-last", help="Test that layout for the models' weights.")
    ] = False,
    test_seconds: Annotated[
        float | None, Option(help="Give a test that is too close to call up to this long.")
    ] = None,
    rules: RuleOptions,
) -> None:
    """Say why a step is slow, and what to try.

    With --channels-last, --picks, --force or --ban, also time the step with and without that.
    """
    from convscope.advice.explain import ScriptRun, explain_file, explain_script
    from convscope.launch import rank_files
    from convscope.launch.request import Request
    from convscope.launch.script import Target
    from convscope.native import ranks
    from convscope.values.files import dump_json

    groups = top_count(top)
    own_output = output and rank_files.path_for(output, ranks.launched_rank())
    check_output(own_output, "recording", Path(script), rules.picks, rules.problems)
    if not module and _is_saved(script):
        if (
            channels_last
            or rules.words()
            or keep_going
            or {warmup, seconds, test_seconds} != {None}
        ):
            raise InputError(f"{script} is no script, so only --json, --top and -o go with it.")
        # What follows a script is its own. A file has no such words, so these may come last.
        if not (after := TRAILING.fullmatch(" ".join([*context.args, ""]))):
            raise InputError(f"Options go before {script}.")
        json, groups = json or bool(after["json"]), top_count(after["top"]) or groups
        explanation, status = explain_file(script, output=own_output), 0
    else:
        warmup = defaults.WARMUP_STEPS if warmup is None else warmup
        run = ScriptRun(
            target=Target(name=script, is_module=module, arguments=tuple(context.args)),
            request=rules.added_to(Request(output="", output_label="", warmup=warmup)),
            rule_words=tuple(rules.words()),
            channels_last=channels_last,
            keep_going=keep_going,
            seconds=seconds,
            test_seconds=test_seconds,
            output=output,
            stdout_is_ours=json,
        )
        explanation, status = explain_script(run)
        if ranks.launched_rank():
            raise Exit(status)
    print(dump_json(explanation.to_dict()) if json else explanation.to_text(groups))
    raise Exit(status)
