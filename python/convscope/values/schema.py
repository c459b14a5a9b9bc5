"""Dataclasses to and from JSON data. msgspec holds the data to their annotations."""

from __future__ import annotations

import dataclasses
import difflib
import functools
from typing import Any, TypeVar

import msgspec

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
        "replayed_calls",
        "steps",
        "workspace",
        "time_us",
        "device_us",
        "wall_us",
        "busy_us",
        "convolution_us",
        "tuning_seconds",
        "planning_seconds",
    )
)


@functools.cache
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def to_data(value: Any) -> Any:
    """Plain dictionaries, lists, text and numbers."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Problem):
        return value.to_dict()
    if isinstance(value, dict):
        return {str(key): to_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    return {name: to_data(getattr(value, name)) for name in _field_names(value.__class__)}


def text_subclass(cls: type, data: Any) -> Any:
    """msgspec's hook for ids and selectors."""
    if not isinstance(data, str):
        raise TypeError(f"Expected `str`, got `{type(data).__name__}`")
    return cls(data)


def _with_problems(data: Any, place: str) -> Any:
    """Problems take many spellings, so they read themselves. msgspec passes them through."""
    if isinstance(data, list):
        return [_with_problems(item, f"{place}[{i}]") for i, item in enumerate(data)]
    if not isinstance(data, dict):
        return data
    read = dict(data)
    for key, item in data.items():
        if key == "problem" and item is not None:
            try:
                read[key] = Problem.from_dict(item)
            except InputError as error:
                raise msgspec.ValidationError(f"{error} - at `{place}.problem`") from None
        elif isinstance(item, list | dict):
            read[key] = _with_problems(item, f"{place}.{key}")
    return read


def _check_sense(value: Any, data: Any, place: str) -> None:
    """Refuses what has the right type and yet cannot be meant."""
    if isinstance(value, list | tuple):
        for i, pair in enumerate(zip(value, data, strict=True)):
            _check_sense(*pair, place=f"{place}[{i}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_sense(item, data[key], f"{place}.{key}")
    elif isinstance(value, int | float):
        if not -LARGEST_NUMBER < value < LARGEST_NUMBER:
            raise msgspec.ValidationError(f"`{place}` is out of range")
        if value < 0 and place.rpartition(".")[2] in NEVER_NEGATIVE:
            raise msgspec.ValidationError(f"`{place}` cannot be negative")
    elif isinstance(data, dict):
        names = _field_names(value.__class__)
        # Keys that a later version adds are passed over. A misspelt one must not become a default.
        for key in sorted(data.keys() - names):
            absent = set(names) - data.keys()
            if meant := difflib.get_close_matches(key.lower(), absent, 1, MISSPELLING_LIKENESS):
                raise msgspec.ValidationError(
                    f"`{place}` has {key!r}, which should probably be {meant[0]!r}"
                )
        for name in filter(data.__contains__, names):
            if not isinstance(item := getattr(value, name), str | None):
                _check_sense(item, data[name], f"{place}.{name}")


def _convert(cls: type[T], data: Any) -> T:
    # Not strict, since other programs rewrite 3 as 3.0.
    return msgspec.convert(data, cls, strict=False, dec_hook=text_subclass)


def from_data(cls: type[T], data: Any, where: str) -> T:
    """For data that convscope has just made itself."""
    try:
        return _convert(cls, _with_problems(data, "$"))
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {error}") from None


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
    try:
        data = _with_problems(data, "$")
        value = _convert(cls, data)
        _check_sense(value, data, "$")
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{source}: {error}") from None
    return value


def to_document(kind: str, value: Any) -> dict[str, Any]:
    return {"format": FORMAT, "kind": kind, **to_data(value)}
