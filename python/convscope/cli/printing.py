"""The options that choose how a result is printed."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Option

from convscope.errors import InputError

if TYPE_CHECKING:
    from convscope.values.table import Result


@dataclass
class Printing:
    json: Annotated[bool, Option("--json", help="Print only JSON.")] = False
    csv: Annotated[bool, Option("--csv", help="Print only CSV.")] = False

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise InputError("Choose one of --json and --csv.")

    def show(self, result: Result) -> None:
        from convscope.values.files import dump_json

        if self.csv:
            sys.stdout.write(result.to_csv())
        else:
            print(dump_json(result.to_dict(), depth=4) if self.json else result)
