"""One self-contained HTML page. Each result says what is on its own.

The data goes into the page as JSON, and page.js draws it with text nodes only.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LARGEST_SHARES = 12
PICK = "PyTorch's pick"

Cell = str | list[Any]  # text, or [text, the number that it sorts by]


def bars(
    amounts: dict[str, float], show: Callable[[float], str], most: int = LARGEST_SHARES
) -> list[list[Any]]:
    """The rest, taken together, get no bar: theirs would dwarf all the others."""
    ranked = sorted(amounts.items(), key=lambda item: -item[1])
    shares: list[list[Any]] = [
        [label, amount / (ranked[0][1] or 1), show(amount)] for label, amount in ranked[:most]
    ]
    if rest := ranked[most:]:
        shares.append([f"{len(rest):,} others", None, show(sum(amount for _, amount in rest))])
    return shares


def point(
    algorithm: str, time_us: float | None, workspace: int | None, marks: dict[str, bool]
) -> list[Any]:
    """A list, as a page may hold hundreds of thousands and keys would double its size."""
    time_us = float(f"{time_us:.5g}") if time_us and time_us > 0 else None
    return [algorithm, time_us, workspace, *(mark for mark, holds in marks.items() if holds)]


@dataclass
class Opening:
    """The answer, ahead of the rows. Each of `tries` has its commands."""

    verdict: list[str]
    details: list[str]
    before_tries: str
    tries: list[tuple[str, list[str]]]


@dataclass
class Page:
    title: str
    basis: str
    rows: list[dict[str, Cell]]  # by column; one that is blank throughout is left out
    notes: list[str]
    details: list[dict[str, Any]] = field(default_factory=list)  # one for each row
    shares_title: str = ""
    # label, bar length or None, text; and for a split bar, the kind, fraction and text of each part
    shares: list[list[Any]] = field(default_factory=list)
    roofline: dict[str, Any] | None = None
    curves: list[dict[str, Any]] = field(default_factory=list)
    axis: str = ""
    opening: Opening | None = None
    sorted_by: str = ""  # a column of numbers, from the largest
    further_tables: list[str] = field(default_factory=list)  # as HTML, and so escaped already

    def html(self) -> str:
        import jinja2

        # Ids are long and recur in many rows, so points name theirs by its place in one list.
        ids: dict[str, int] = {}
        details = [
            detail
            | {"points": [[ids.setdefault(p[0], len(ids)), *p[1:]] for p in detail["points"]]}
            for detail in self.details
        ]
        names = self.rows[0] if self.rows else ()
        columns = [n for n in names if any(row[n] not in ("-", ["-", None]) for row in self.rows)]
        rows = [[row[name] for name in columns] for row in self.rows]
        drawn = ("shares", "roofline", "curves", "axis", "sorted_by")
        data = {name: getattr(self, name) for name in drawn}
        data |= {"columns": columns, "rows": rows, "ids": list(ids)}
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        templates = jinja2.Environment(loader=loader, autoescape=True)
        templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        return templates.get_template("page.html").render(page=self, data=data, details=details)
