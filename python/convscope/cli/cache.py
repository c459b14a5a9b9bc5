"""`convscope cache`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from convscope.cli.options import check_output
from convscope.cli.printing import Printing
from convscope.errors import Error
from convscope.progress import say


def cache_command(
    printing: Printing,
    export: Annotated[
        Path | None, Option(metavar="FILE", help="Merge them into this picks file.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Delete them, after any export.")] = False,
) -> None:
    """Show, export or clear the picks that --auto has cached."""
    from convscope.native.build import cache_folder
    from convscope.picks.cache import PickCache
    from convscope.values.table import printable
    from convscope.values.units import plural

    if export:
        check_output(export, "picks")
    cache = PickCache(cache_folder())
    cache.refresh()
    for complaint in cache.complaints:
        say(printable(complaint))
    picks = cache.picks()
    count = plural(len(picks), "pick")
    if export:
        if not len(picks):
            raise Error(f"{cache.folder} holds no picks, so there is nothing to export.")
        picks.save(export)
        say(printable(f"exported {count} to {export}"))
    if clear:
        cache.clear()
        say(printable(f"cleared {count} from {cache.folder.parent}"))
    if not (export or clear):
        printing.show(picks, saved=True)
        say(printable(f"{cache.folder} holds {count}"))
