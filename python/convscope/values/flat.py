"""A result's flat rows, and the types of their columns. CSV and pandas get the same ones."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from convscope.errors import Error
from convscope.values.problem import Problem
from convscope.values.schema import LARGEST_NUMBER

if TYPE_CHECKING:
    import pandas

FlatRow = dict[str, Any]
Columns = dict[str, type]  # each is bool, int, float or str
# Each takes a missing value, so a column's type does not depend on which rows there are. Arrow's
# strings would refuse a name that is not valid Unicode.
DTYPES = {bool: "boolean", int: "Int64", float: "float64", str: "string[python]"}


def _common_type(kinds: set[Any]) -> type:
    kinds = kinds - {types.NoneType}
    return next((k for k in (bool, int) if kinds == {k}), float if kinds <= {int, float} else str)


def columns_of(cls: type, prefix: str = "", without: Sequence[str] = ()) -> Columns:
    """For a dataclass's fields. A problem's take the place of `problem`."""
    hints, columns = typing.get_type_hints(cls), Columns()
    for name in (field.name for field in dataclasses.fields(cls) if field.name not in without):
        hint = hints[name]
        kinds = set(typing.get_args(hint)) if isinstance(hint, types.UnionType) else {hint}
        if Problem in kinds:
            columns |= PROBLEM_COLUMNS
        else:
            columns[prefix + name.rstrip("_")] = _common_type(kinds)
    return columns


PROBLEM_COLUMNS: Columns = columns_of(Problem) | {"alignment": int, "alignments": str}


def column_names(rows: Sequence[FlatRow], declared: Columns) -> list[str]:
    """Those `declared` are there even if no row has them."""
    return list(dict.fromkeys([*(key for row in rows for key in row), *declared]))


def flat_cell(value: Any) -> Any:
    if isinstance(value, dict):
        value = [f"{key}={item}" for key, item in value.items()]
    return " ".join(map(str, value)) if isinstance(value, list | tuple) else value


def to_frame(rows: Sequence[FlatRow], declared: Columns) -> pandas.DataFrame:
    """A column that is not declared gets the type of its values."""
    try:
        import pandas
    except ImportError as error:
        raise Error(
            f"to_pandas needs pandas ({error}). Run `pip install pandas`, or use to_csv."
        ) from error

    def column(name: str) -> pandas.Series:
        cells = [flat_cell(row.get(name)) for row in rows]
        kind = declared.get(name) or _common_type(set(map(type, cells)))
        if kind is int and any(abs(int(cell or 0)) >= LARGEST_NUMBER for cell in cells):
            kind = float  # such as the FLOPs of a problem that no GPU could run
        return pandas.Series([c if c is None else kind(c) for c in cells], dtype=DTYPES[kind])

    return pandas.DataFrame({name: column(name) for name in column_names(rows, declared)})
