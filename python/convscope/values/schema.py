"""Dataclasses to and from JSON data, checked against their annotations."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from typing import Any, TypeVar

from convscope.errors import InputError
from convscope.values.problem import Problem

T = TypeVar("T")
FORMAT = 1
LARGEST_NUMBER = 2**63
_WORDS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def to_data(value: Any) -> Any:
    if isinstance(value, Problem):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    return [to_data(item) for item in value] if isinstance(value, list | tuple) else value


@functools.cache
def _fields(cls: Any) -> list[tuple[str, Any, bool]]:
    hints = typing.get_type_hints(cls)
    return [
        (f.name, hints[f.name], f.default is f.default_factory is dataclasses.MISSING)
        for f in dataclasses.fields(cls)
    ]


def _convert(kind: Any, data: Any, where: str) -> Any:
    if kind in _WORDS:
        if type(data) is not kind and not (kind is float and type(data) is int):
            raise InputError(f"{where} must be {_WORDS[kind]}, not {data!r:.60}.")
        if kind in (int, float) and not -LARGEST_NUMBER < data < LARGEST_NUMBER:
            raise InputError(f"{where} is out of range.")
        return data
    if kind is Problem:
        try:
            return Problem.from_dict(data)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if data is None else _convert(arguments[0], data, where)
    if origin in (list, tuple):
        if not isinstance(data, list):
            raise InputError(f"{where} must be a list.")
        return origin(_convert(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(data))
    if not isinstance(data, dict):
        raise InputError(f"{where} must be an object.")
    if origin is dict:
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    values = {}
    for name, hint, required in _fields(kind):
        if name in data:
            values[name] = _convert(hint, data[name], f"{where}.{name}".replace(":.", ": "))
        elif required:
            raise InputError(f"{where} has no {name!r}.")
    return kind(**values)


def from_data(cls: type[T], data: Any, where: str) -> T:
    return typing.cast(T, _convert(cls, data, where))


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
    if type(version) is not int or version < 1:
        raise InputError(f"{source} has no valid format number.")
    if version > FORMAT:
        raise InputError(f"{source} has format {version}, newer than this convscope. Upgrade it.")
    return from_data(cls, data, f"{source}:")


def to_document(kind: str, value: Any) -> dict[str, Any]:
    return {"format": FORMAT, "kind": kind, **to_data(value)}
