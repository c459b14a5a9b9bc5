"""Dataclasses to and from JSON data, checked against their annotations."""

from __future__ import annotations

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from convscope.errors import InputError
from convscope.values.problem import Problem

T = TypeVar("T")
FORMAT = 1
LARGEST_NUMBER = 2**63
MISSPELLING_LIKENESS = 0.8  # one wrong letter in five
NEVER_NEGATIVE = frozenset(
    (
        "calls",
        "benchmark_calls",
        "captured_calls",
        "steps",
        "workspace",
        "time_us",
        "tuning_seconds",
    )
)
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


Reader = Callable[[Any], Any]


def to_data(value: Any) -> Any:
    if value is None or type(value) in _WORDS:
        return value
    if isinstance(value, Problem):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    return [to_data(item) for item in value] if isinstance(value, list | tuple) else value


class _Mismatch(Exception):
    """Gathers its place on the way out, so that sound data never pays for naming one."""

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint
        self.place = ""


def _read_items(items: Iterable[tuple[int | str, Reader, Any]]) -> dict[Any, Any]:
    values = {}
    for key, read, item in items:
        try:
            values[key] = read(item)
        except _Mismatch as error:
            error.place = (f"[{key}]" if isinstance(key, int) else f".{key}") + error.place
            raise
    return values


def _read_scalar(kind: type, data: Any) -> Any:
    if type(data) is not kind:
        if kind is int and type(data) is float and data.is_integer():
            data = int(data)
        elif not (kind is float and type(data) is int):
            raise _Mismatch(f" must be {_WORDS[kind]}, not {data!r:.60}.")
    if kind in (int, float) and not -LARGEST_NUMBER < data < LARGEST_NUMBER:
        raise _Mismatch(" is out of range.")
    return data


def _read_problem(data: Any) -> Problem:
    try:
        return Problem.from_dict(data)
    except InputError as error:
        raise _Mismatch(f": {error}") from None


def _read_sequence(origin: type, read: Reader, data: Any) -> Any:
    if not isinstance(data, list):
        raise _Mismatch(" must be a list.")
    return origin(_read_items((i, read, item) for i, item in enumerate(data)).values())


def _read_mapping(read: Reader, data: Any) -> dict[str, Any]:
    if not isinstance(data, dict):
        raise _Mismatch(" must be an object.")
    return _read_items((key, read, item) for key, item in data.items())


def _dataclass_reader(cls: Any, from_file: bool) -> Reader:
    hints, fields = typing.get_type_hints(cls), dataclasses.fields(cls)
    readers = {f.name: _reader(hints[f.name], from_file) for f in fields}
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]

    def read(data: Any) -> Any:
        if not isinstance(data, dict):
            raise _Mismatch(" must be an object.")
        # Keys that a later version adds are passed over. A misspelt one must not become a default.
        for key in sorted(data.keys() - readers.keys()) if from_file else ():
            absent = readers.keys() - data.keys()
            if meant := difflib.get_close_matches(key.lower(), absent, 1, MISSPELLING_LIKENESS):
                raise _Mismatch(f" has {key!r}, which should probably be {meant[0]!r}.")
        for name in required:
            if name not in data:
                raise _Mismatch(f" has no {name!r}.")
        values = _read_items((k, readers[k], v) for k, v in data.items() if k in readers)
        for name in values.keys() & NEVER_NEGATIVE:
            if isinstance(values[name], int | float) and values[name] < 0:
                raise _Mismatch(f".{name} cannot be negative.")
        return cls(**values)

    return read


@functools.cache
def _reader(kind: Any, from_file: bool) -> Reader:
    if kind in _WORDS:
        return functools.partial(_read_scalar, kind)
    if kind is Problem:
        return _read_problem
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        read = _reader(arguments[0], from_file)
        return lambda data: None if data is None else read(data)
    if origin in (list, tuple):
        return functools.partial(_read_sequence, origin, _reader(arguments[0], from_file))
    if origin is dict:
        return functools.partial(_read_mapping, _reader(arguments[1], from_file))
    return _dataclass_reader(kind, from_file)


def _read(kind: Any, data: Any, where: str, from_file: bool) -> Any:
    try:
        return _reader(kind, from_file)(data)
    except _Mismatch as error:
        place = error.place.replace(".", ": ", 1) if from_file else error.place
        raise InputError(f"{where}{place}{error.complaint}") from None


def from_data(cls: type[T], data: Any, where: str) -> T:
    return typing.cast(T, _read(cls, data, where, from_file=False))


def kind_of(data: Any) -> str | None:
    """Which of our files this is."""
    if not isinstance(data, dict):
        return None
    kind = data.get("kind", "recording" if "convolutions" in data else None)
    return kind if isinstance(kind, str) else None


def from_document(cls: type[T], kind: str, data: Any, source: object) -> T:
    found = kind_of(data)
    if found != kind:
        other = f"a {found} file" if found else "not one of convscope's files"
        raise InputError(f"{source} is {other}; a {kind} file is needed here.")
    version = data.get("format")
    if type(version) not in (int, float) or version % 1 or version < 1:
        raise InputError(f"{source} has no valid format number.")
    if version > FORMAT:
        raise InputError(f"{source} has format {version}, newer than this convscope. Upgrade it.")
    return typing.cast(T, _read(cls, data, str(source), from_file=True))


def to_document(kind: str, value: Any) -> dict[str, Any]:
    return {"format": FORMAT, "kind": kind, **to_data(value)}
