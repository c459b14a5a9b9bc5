"""How results print: as text that fits 100 columns, as HTML in notebooks and pages, and as CSV."""

from __future__ import annotations

import csv
import html
import io
import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, overload

from rich.cells import cell_len

from convscope.errors import InputError
from convscope.values import files, schema
from convscope.values.flat import Columns, FlatRow, column_names, flat_cell, to_frame
from convscope.values.page import Cell, Page
from convscope.values.units import counted, shown_number

if TYPE_CHECKING:
    import pandas

WIDTH = 100
GAP = "  "
NARROWEST_COLUMN = 8
# On a terminal, a table of more than LONG_ROWS is cut to TOP_ROWS. Rows may take two lines each.
LONG_ROWS = 30
TOP_ROWS = 15
_NUMERIC = re.compile(r"[-+]?[\d,.]*(x|%| ?[KMG]iB| B| [mu]?s)?")


def printable(text: str) -> str:
    """Control characters in a user's text must not reach the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _wrap(text: str, width: int) -> list[str]:
    """Breaks at the joints of names and ids where it can. Nothing is ever cut off."""
    if cell_len(text) <= width:
        return [text]
    lines = [""]
    for word in re.split(r"(?<=[ ./])(?!\d)|(?<= )|(?=_k\d)", text):
        for piece in [word] if cell_len(word.rstrip()) <= width else word:
            if cell_len((lines[-1] + piece).rstrip()) > width:
                lines.append("")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def paragraph(text: str, indent: str = "") -> str:
    """Indented text is there to be copied, and stays on one line."""
    return printable(text) if text.startswith(GAP) else wrapped(text, indent)


def filled_columns(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: cells for name, cells in columns.items() if set(cells) != {"-"}}


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = field(default_factory=list)
    summary: Sequence[str] = ()  # paragraphs between the title and the rows
    # How much each row matters, and the word for that. Without them, the first rows are the top.
    weights: Sequence[float] = ()
    weighed_by: str = ""
    # This many leading cells are left blank where they repeat the row above.
    repeating: int = 0

    def _shown_rows(self) -> list[Sequence[str]]:
        lead = self.repeating
        return [
            [*[""] * lead, *row[lead:]] if lead and row[:lead] == above[:lead] else row
            for above, row in zip([[], *self.rows], self.rows, strict=False)
        ]

    def order(self, key: str) -> list[int]:
        """The rows' places: numbers from the largest, text from A, and blanks last."""
        places = range(len(self.rows))
        if key == self.weighed_by.lower():
            return sorted(places, key=lambda i: -self.weights[i]) if self.weights else [*places]
        column = [name.lower() for name in self.columns].index(key)
        cells = [row[column] for row in self.rows]
        numbers = list(map(shown_number, cells))
        # The first column names the rows, even where the names are numbers.
        if column and any(number is not None for number in numbers):
            return sorted(places, key=lambda i: (numbers[i] is None, -(numbers[i] or 0)))
        padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), c.lower()) for c in cells]
        return sorted(places, key=lambda i: (cells[i] in ("", "-"), padded[i]))

    def _widths(self, cells: list[list[str]]) -> list[int]:
        lengths = [[cell_len(cell) for cell in column] for column in zip(*cells, strict=True)]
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
        lines = [paragraph(text) for text in (self.title, *self.summary) if text]
        if self.rows:
            cells = [
                [printable(cell) for cell in row] for row in (self.columns, *self._shown_rows())
            ]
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
                        space = " " * (width - cell_len(piece))
                        parts.append(space + piece if flush_right else piece + space)
                    lines.append(GAP.join(parts).rstrip())
        return "\n".join(lines + [paragraph(note, "  ") for note in self.notes])

    def html(self) -> str:
        def line(tag: str, cells: Iterable[str]) -> str:
            return "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)

        body = "".join(f"<tr>{line('td', row)}</tr>" for row in self._shown_rows())
        table = f"<table><tr>{line('th', self.columns)}</tr>{body}</table>" if self.rows else ""
        return line("p", [self.title, *self.summary]) + table + line("p", self.notes)

    def page(self, title: str) -> Page:
        columns: dict[str, list[Cell]] = {}
        for name, cells in zip(self.columns, zip(*self.rows, strict=True), strict=False):
            is_numeric = all(map(_NUMERIC.fullmatch, cells))
            columns[name] = [[c, shown_number(c)] if is_numeric else c for c in cells]
        rows = [dict(zip(columns, r, strict=True)) for r in zip(*columns.values(), strict=True)]
        return Page(title, " ".join([self.title, *self.summary]), rows, list(self.notes))


@dataclass(frozen=True)
class View:
    """Which of a result's rows are printed, and in what order.

    top: at most this many: the first in the order asked for, or else those that matter most.
    sort: a column's heading.
    filter: text that a row must contain, in any letter case.
    fit: without `top`, cut a long table to what a screen holds.
    how_to_see_all: ends the note under a table that was cut.
    """

    top: int | None = None
    sort: str | None = None
    filter: str | None = None
    fit: bool = False
    how_to_see_all: str = "--top all prints them all."

    def __post_init__(self) -> None:
        if self.top is not None:
            counted("--top", self.top)
        for option, text in (("--sort", self.sort), ("--filter", self.filter)):
            if text is not None and not text.strip():
                raise InputError(f"{option} needs some text.")

    def of(self, tables: list[Table]) -> list[Table]:
        """Tables with the first one's columns hold the rows. Any others sum them up."""
        listings = [table for table in tables if table.rows][:1]
        columns = listings[0].columns if listings else None
        viewed = [self._of_listing(t) if t.rows and t.columns == columns else t for t in tables]
        if any(len(new.rows) < len(old.rows) for new, old in zip(viewed, tables, strict=True)):
            viewed.sort(key=lambda table: table.columns == columns)
        return viewed

    def _of_listing(self, table: Table) -> Table:
        key = self.sort and self.sort.strip().lower()
        keys = list(filter(None, (table.weighed_by, *table.columns)))
        if key and key not in map(str.lower, keys):
            raise InputError(f"--sort takes one of: {', '.join(keys)}; not {self.sort!r}.")
        wanted = (self.filter or "").lower()
        matching = [i for i, row in enumerate(table.rows) if wanted in " ".join(row).lower()]
        top = self.top or (TOP_ROWS if self.fit and len(matching) > LONG_ROWS else len(matching))
        if not key and top < len(matching):
            key = table.weighed_by.lower()
        kept = set(matching)
        places = [i for i in table.order(key) if i in kept] if key else matching
        notes = []
        if self.filter:
            notes.append(f"{len(matching):,} of {len(table.rows):,} rows contain {self.filter!r}.")
        if top < len(matching):
            which = (
                f"top {top:,} of {len(matching):,} rows, by {key}"
                if key
                else f"first {top:,} of {len(matching):,} rows"
            )
            notes.append(f"These are the {which}. {self.how_to_see_all}")
        rows = [table.rows[i] for i in places[:top]]
        return replace(table, rows=rows, notes=[*notes, *table.notes], weights=())


def _csv_cell(value: Any) -> Any:
    if not isinstance(value := flat_cell(value), str):
        return value
    value = printable(value)
    # A spreadsheet would run this as a formula.
    return "'" + value if value.lstrip().startswith(("=", "+", "-", "@")) else value


def to_csv(rows: Sequence[FlatRow], declared: Columns | None = None) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, column_names(rows, declared or {}), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _csv_cell(value) for key, value in row.items()} for row in rows)
    return output.getvalue()


def _given_or_written(text: str, path: files.PathLike | None, form: str) -> str | None:
    if path is None:
        return text
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Give a file's path, or none to get the text; not {type(path).__name__}.")
    files.write_text(path, text, form)
    return None


class Result:
    """Anything that convscope answers with. A subclass gives its tables, flat rows and page."""

    def to_dict(self) -> dict[str, Any]:
        return dict(schema.to_data(self))

    def _page(self) -> Page:
        """Its tables as they print, for a result that has nothing to draw."""
        first, *others = self._tables()
        page = first.page(type(self).__name__)
        page.further_tables = [table.html() for table in others]
        return page

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def _flat_rows(self) -> list[FlatRow]:
        raise NotImplementedError

    def _columns(self) -> Columns:
        """Those that its flat rows may have, so that an empty result has them too."""
        return {}

    def to_pandas(self) -> pandas.DataFrame:
        """The rows of `to_csv`, in columns of numbers, booleans and text. It needs pandas."""
        return to_frame(self._flat_rows(), self._columns())

    @overload
    def to_csv(self, path: None = None) -> str: ...
    @overload
    def to_csv(self, path: files.PathLike) -> None: ...
    def to_csv(self, path: files.PathLike | None = None) -> str | None:
        """Gives the text, or writes it. It replaces only a table with the same columns."""
        return _given_or_written(to_csv(self._flat_rows(), self._columns()), path, files.CSV)

    @overload
    def to_html(self, path: None = None) -> str: ...
    @overload
    def to_html(self, path: files.PathLike) -> None: ...
    def to_html(self, path: files.PathLike | None = None) -> str | None:
        """Gives a page that loads nothing else, or writes it. It replaces only a page."""
        return _given_or_written(self._page().html(), path, files.PAGE)

    def to_text(
        self, top: int | None = None, sort: str | None = None, filter: str | None = None
    ) -> str:
        """What `print` shows, or part of it, as with the options --top, --sort and --filter."""
        return text_of(self, View(top, sort, filter, how_to_see_all="print() shows them all."))

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self._tables())


class Interrupted(KeyboardInterrupt):
    """`finished` is the result for the part that was done. The command line prints it."""

    def __init__(self, finished: Result) -> None:
        super().__init__()
        self.finished = finished


class SavedResult(Result):
    """A result that is also a kind of file."""

    _KIND = ""

    def to_dict(self) -> dict[str, Any]:
        return schema.to_document(self._KIND, self)

    def save(self, path: files.PathLike) -> None:
        """As a page for .html, as CSV for .csv, and otherwise as JSON, which `load` opens."""
        form = files.form_named_by(path)
        if form == files.PAGE:
            self.to_html(path)
        elif form == files.CSV:
            self.to_csv(path)
        else:
            files.write_text(path, files.dump_json(self.to_dict()) + "\n", self._KIND)


def text_of(result: Result, view: View) -> str:
    return "\n\n".join(table.text() for table in view.of(result._tables()))
