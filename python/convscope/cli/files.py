"""Commands that only read saved files: report and diff."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from convscope.cli.options import Printing, check_output
from convscope.errors import InputError


def report_command(
    file: Annotated[Path, Argument(help="A recording, comparison, sweep or picks file.")],
    printing: Printing,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a self-contained HTML page.")
    ] = None,
    trials: Annotated[
        bool, Option("--trials", help="Show the trials that PyTorch's autotuner made.")
    ] = False,
    commands: Annotated[
        bool, Option("--commands", help="Print the command that reproduces each row.")
    ] = False,
) -> None:
    """Print a saved file, or turn it into an HTML page."""
    from convscope.report import saved
    from convscope.values.commands import reproducing_command
    from convscope.values.files import write_text
    from convscope.values.recording import Recording, by_layer, layer_label, trial_tables
    from convscope.values.table import printable

    if bool(output) + trials + commands + printing.json + printing.csv > 1:
        raise InputError("Choose one of -o, --trials, --commands, --json and --csv.")
    check_output(output, file)
    result = saved.load(file)
    if output:
        from convscope.report.page import render

        write_text(output, render(result))
    elif not (trials or commands):
        printing.show(result)
    elif not isinstance(result, Recording):
        raise InputError("--trials and --commands need a recording.")
    elif trials:
        print(
            "\n\n".join(table.text() for table in trial_tables(result)) or "Nothing was autotuned."
        )
    else:
        for row in by_layer(result.convolutions):
            print(printable(f"# {layer_label(row)} {row.problem.pass_}"))
            print(printable(reproducing_command(row) or "# no known algorithm ran on a GPU"))


def diff_command(
    before: Annotated[Path, Argument(help="A recording or a comparison.")],
    after: Annotated[Path, Argument(help="Another of the same kind.")],
    printing: Printing,
    fail_on_change: Annotated[
        bool, Option("--fail-on-change", help="Exit 1 unless backends and picks are the same.")
    ] = False,
    fail_if_slower: Annotated[
        float | None,
        Option(
            metavar="PERCENT", min=3, help="Exit 1 if a problem slowed by more. Needs comparisons."
        ),
    ] = None,
) -> None:
    """Show what changed between two runs, ranks or torch versions."""
    from convscope.report import saved
    from convscope.report.diff import diff
    from convscope.values.units import positive

    if fail_if_slower is not None:
        positive("--fail-if-slower", fail_if_slower)
    result = diff(saved.load(before), saved.load(after))
    if fail_if_slower is not None and not (result.timed or result.regressions(fail_if_slower)):
        raise InputError(
            "--fail-if-slower needs times for the same problems on both sides. "
            "`compare -o` saves them."
        )
    printing.show(result)
    slower = [] if fail_if_slower is None else result.regressions(fail_if_slower)
    changed = [
        c for c in result.changes if fail_on_change and set(c.changes) - {"slower", "faster"}
    ]
    if slower or changed:
        print(
            f"convscope: {len(slower)} regressions and {len(changed)} changes fail the check",
            file=sys.stderr,
        )
        raise Exit(1)
