"""How results print: as text that fits 100 columns, as HTML in notebooks, and as CSV."""

from __future__ import annotations

import csv
import html
import io
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

WIDTH = 100
GAP = "  "
NARROWEST_COLUMN = 8
_NUMERIC = re.compile(r"[-+]?[\d,.]*(x|%| ?[KMG]iB| B| [mu]?s)?")


def printable(text: str) -> str:
    """Control characters in a user's text must not reach the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(c) in "WF" for c in text if c > "\xff")


def _wrap(text: str, width: int) -> list[str]:
    """Breaks at the joints of names and ids where it can. Nothing is ever cut off."""
    if _width(text) <= width:
        return [text]
    lines = [""]
    for word in re.split(r"(?<=[ ./])(?!\d)|(?<= )|(?=_k\d)", text):
        for piece in [word] if _width(word.rstrip()) <= width else word:
            if _width((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)

    def _widths(self, cells: list[list[str]]) -> list[int]:
        lengths = [[_width(cell) for cell in column] for column in zip(*cells, strict=True)]
        widths = [max(column) for column in lengths]
        while sum(widths) + len(GAP) * (len(widths) - 1) > WIDTH:
            # Narrow the column in which that wraps the fewest cells, wide columns first.
            narrowable = [i for i, width in enumerate(widths) if width > NARROWEST_COLUMN]
            if not narrowable:
                break
            cost = {i: sum(n >= widths[i] for n in lengths[i]) / widths[i] ** 3 for i in narrowable}
            widths[min(cost, key=cost.__getitem__)] -= 1
        return widths

    def text(self) -> str:
        lines = [paragraph(self.title)] if self.title else []
        if self.rows:
            cells = [[printable(cell) for cell in row] for row in (self.columns, *self.rows)]
            widths = self._widths(cells)
            right = [
                all(_NUMERIC.fullmatch(cell) for cell in column[1:])
                for column in zip(*cells, strict=True)
            ]
            cells.insert(1, ["-" * width for width in widths])
            for row in cells:
                wrapped = list(map(_wrap, row, widths))
                for depth in range(max(map(len, wrapped))):
                    parts = []
                    for pieces, width, flush_right in zip(wrapped, widths, right, strict=True):
                        piece = pieces[depth] if depth < len(pieces) else ""
                        space = " " * (width - _width(piece))
                        parts.append(space + piece if flush_right else piece + space)
                    lines.append(GAP.join(parts).rstrip())
        return "\n".join(lines + [paragraph(note, "  ") for note in self.notes])

    def html(self) -> str:
        def line(tag: str, cells: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in self.rows)
        table = f"<table><tr>{line('th', self.columns)}</tr>{body}</table>" if self.rows else ""
        return line("p", [self.title]) + table + line("p", self.notes)


def _csv_cell(value: Any) -> Any:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        return value
    value = printable(value)
    # A spreadsheet would run this as a formula.
    return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value


def to_csv(rows: Sequence[dict[str, Any]]) -> str:
    output = io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(output, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return output.getvalue()


class Result:
    """Anything that convscope answers with."""

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def _flat_rows(self) -> list[dict[str, Any]]:
        raise NotImplementedError

    def to_csv(self) -> str:
        return to_csv(self._flat_rows())

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())
