"""Saves a result in the form that the file's name asks for."""

from __future__ import annotations

from typing import Any

from convscope.values import files
from convscope.values.table import Result


def save(result: Result, path: files.PathLike, kind: str) -> None:
    """As a page, as CSV, or under any other name as the JSON of its `kind`."""
    form = files.form_named_by(path)
    if form == files.PAGE:
        from convscope.report.page import render  # which builds on the results

        drawn: Any = result
        files.write_text(path, render(drawn), form)
    elif form == files.CSV:
        files.write_text(path, result.to_csv(), form)
    else:
        files.write_text(path, files.dump_json(result.to_dict()) + "\n", kind)
