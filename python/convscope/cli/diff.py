"""`convscope diff`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from convscope.cli.printing import Printing
from convscope.errors import InputError
from convscope.progress import say


def diff_command(
    before: Annotated[Path, Argument(help="A recording, a trace or a comparison.")],
    after: Annotated[Path, Argument(help="Another of the same kind.")],
    printing: Printing,
    fail_on_change: Annotated[
        bool, Option("--fail-on-change", help="Exit 1 unless backends and picks are the same.")
    ] = False,
    fail_if_slower: Annotated[
        float | None,
        Option(metavar="PERCENT", min=3, help="Exit 1 if a problem slowed by more. Needs times."),
    ] = None,
    measure: Annotated[
        bool,
        Option("--measure", help="Time the ban on nondeterminism that it prints. Needs a GPU."),
    ] = False,
) -> None:
    """Show what changed between two runs, and where their numbers part."""
    from convscope.report.diff import diff
    from convscope.values.units import positive

    if fail_if_slower is not None:
        positive("--fail-if-slower", fail_if_slower)
    result = diff(before, after)
    if fail_if_slower is not None and not (result.timed or result.regressions(fail_if_slower)):
        raise InputError(
            "--fail-if-slower needs times for the same problems on both sides. "
            "`compare -o` saves them, and traces have them."
        )
    if measure:
        from convscope.advice.ban_cost import cost_of_ban
        from convscope.results.recording import Recording

        if not result.agreement:
            raise InputError("--measure needs two recordings, made with --check.")
        varying = result.divergence.varying if result.divergence else []
        result.agreement.notes += cost_of_ban(Recording.load(before), varying)
    printing.show(result, saved=True)
    slower = [] if fail_if_slower is None else result.regressions(fail_if_slower)
    changed = [
        c for c in result.changes if fail_on_change and set(c.changes) - {"slower", "faster"}
    ]
    if slower or changed:
        say(f"{len(slower)} regressions and {len(changed)} changes fail the check")
        raise Exit(1)
