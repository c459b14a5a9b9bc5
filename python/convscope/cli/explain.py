"""`convscope explain`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from convscope.cli.options import check_output
from convscope.cli.rule_options import RuleOptions
from convscope.cli.run import Module, Warmup
from convscope.errors import InputError
from convscope.values import defaults

SAVED_SUFFIXES = (".json", ".gz")


def _is_saved(name: str) -> bool:
    """A recording or a trace, and so no script."""
    from convscope.traces.stream import is_trace

    path = Path(name)
    return path.suffix in SAVED_SUFFIXES or (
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
    from convscope.results.explanation_text import screen
    from convscope.values.files import dump_json

    own_output = output and rank_files.path_for(output, ranks.launched_rank())
    check_output(own_output, "recording", Path(script), rules.picks, rules.problems)
    if not module and _is_saved(script):
        if channels_last or rules.words() or keep_going or (warmup, seconds) != (None, None):
            raise InputError(f"{script} is no script, so only --json and -o go with it.")
        if context.args not in ([], ["--json"]):
            raise InputError(f"Options go before {script}.")
        json = json or bool(context.args)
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
            output=output,
            stdout_is_ours=json,
        )
        explanation, status = explain_script(run)
        if ranks.launched_rank():
            raise Exit(status)
    print(dump_json(explanation.to_dict()) if json else screen(explanation))
    raise Exit(status)
