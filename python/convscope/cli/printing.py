"""The options that choose how a result is printed."""

from __future__ import annotations

import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from convscope.errors import InputError

if TYPE_CHECKING:
    from convscope.values.table import Result, View


def top_count(text: str | None) -> int | None:
    """What --top asks for. `all` gives more than any result has."""
    if text is None:
        return None
    if text.lower() == "all":
        return 10**9
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise InputError(f"--top takes a whole number, 1 or more, or all; not {text!r}.")
    return int(text)


@dataclass
class Printing:
    json: Annotated[bool, Option("--json", help="Print only JSON.")] = False
    csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False
    top: Annotated[
        str | None, Option(metavar="N|all", help="Rows to print. A terminal gets what fits.")
    ] = None
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help="Sort the table; numbers from the largest.")
    ] = None
    filter: Annotated[
        str | None, Option(metavar="TEXT", help="Print only the rows that contain this.")
    ] = None

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise InputError("Choose one of --json and --csv.")
        self.view()  # so that a bad value is refused before the work

    @property
    def selects_rows(self) -> bool:
        return (self.top, self.sort, self.filter) != (None, None, None)

    def view(self) -> View:
        from convscope.values.table import View

        fit = self.top is None and sys.stdout.isatty()
        return View(top_count(self.top), self.sort, self.filter, fit=fit)

    def show(self, result: Result, saved: bool = False) -> None:
        """`saved` says that the result came from a file, and so is cheap to print again."""
        from convscope.values.files import dump_json
        from convscope.values.table import text_of

        if self.json or self.csv:
            if self.selects_rows:
                print("convscope: JSON and CSV hold every row, in order.", file=sys.stderr)
            whole = result.to_csv() if self.csv else dump_json(result.to_dict(), depth=4) + "\n"
            sys.stdout.write(whole)
            return
        try:
            print(text_of(result, self.view()))
        except InputError:
            # Only the result knows its columns, and a misspelt one must not cost the measurements.
            if not saved:
                print(text_of(result, replace(self.view(), sort=None, fit=False)))
            raise
