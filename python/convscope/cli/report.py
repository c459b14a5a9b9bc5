"""`convscope report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from convscope.cli.options import check_output
from convscope.cli.printing import Printing
from convscope.errors import InputError


def report_command(
    files: Annotated[
        list[Path],
        Argument(help="A file that convscope saved, a torch.profiler trace, or ranks' recordings."),
    ],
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
    """Print a saved file or a trace, or turn it into an HTML page.

    Several recordings are taken for a job's ranks, and compared.
    """
    from convscope.report import saved
    from convscope.results.recording import Recording
    from convscope.results.recording_table import trial_table
    from convscope.rows.commands import reproducing_command
    from convscope.rows.row import by_layer, layer_label
    from convscope.values.table import printable

    if bool(output) + trials + commands + printing.json + printing.csv > 1:
        raise InputError("Choose one of -o, --trials, --commands, --json and --csv.")
    if printing.selects_rows and (output or trials or commands):
        raise InputError("--top, --sort and --filter do not go with -o, --trials or --commands.")
    file, *others = files
    if others:
        from convscope.report.ranks import compare_ranks

        if output or trials or commands:
            raise InputError("-o, --trials and --commands take one file.")
        printing.show(compare_ranks(files), saved=True)
        return
    check_output(output, "page", file)
    result = saved.load(file)
    if output:
        result.to_html(output)
    elif not (trials or commands):
        printing.show(result, saved=True)
    elif not isinstance(result, Recording):
        raise InputError("--trials and --commands need a recording.")
    elif trials:
        tables = [trial_table(row).text() for row in result if row.trials]
        print("\n\n".join(tables) or "Nothing was autotuned.")
    else:
        for row in by_layer(result.convolutions):
            print(printable(f"# {layer_label(row)} {row.problem.pass_}"))
            print(printable(reproducing_command(row) or "# no known algorithm ran on a GPU"))
