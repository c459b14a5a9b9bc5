"""Sizes and times, in and out."""

from __future__ import annotations

import math
import re
from collections import Counter

from convscope.errors import InputError

_SIZE = re.compile(r"(\d{1,19}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?")
_UNITS = {"": 1, "x": 1, "%": 1, "us": 1, "ms": 1e3, "s": 1e6}
_UNITS |= {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_SHOWN = re.compile(rf"([-+]?\d[\d,]*(?:\.\d+)?) ?({'|'.join(_UNITS)})")


def parse_bytes(value: int | str | None) -> int | None:
    """`256MiB`, `1GB`, `64M` (binary, like MiB) or a plain number of bytes."""
    if value is None:
        return None
    text = str(value).strip().lower()
    match = _SIZE.fullmatch(text)
    if not match:
        raise InputError(f"{value!r} is not a size. Give bytes, or a size such as 256MiB.")
    base = 1000 if text.endswith("b") and not match[3] else 1024
    return min(int(float(match[1]) * base ** " kmgt".index(match[2] or " ")), 2**62)


def positive(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")
    return value


def checked_share(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise InputError(f"{name} must be at least 0 and less than 1, not {value!r}.")
    return value


def counted(name: str, value: int, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return value


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def commonest(counts: Counter[str]) -> str:
    [(name, _)] = counts.most_common(1)
    return f"{name} and {plural(len(counts) - 1, 'other')}" if len(counts) > 1 else name


def show_bytes(count: int | None) -> str:
    if count is None:
        return "-"
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.{0 if count >= 10 * size else 1}f} {unit}"
    return f"{count} B" if count else "0"


def show_us(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:,.{0 if abs(microseconds) >= 1000 else 1}f}"


def show_duration(microseconds: float) -> str:
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if abs(microseconds) >= size:
            return f"{microseconds / size:,.2f} {unit}"
    return f"{microseconds:.1f} us"


def show_share(part: float | None, whole: float) -> str:
    return "-" if part is None else f"{part / whole:.1%}"


def show_ratio(value: float | None, base: float | None) -> str:
    return f"{value / base:.2f}x" if value and base else "-"


def shown_number(text: str) -> float | None:
    """Reads back what the functions above show, in bytes or microseconds, so that it can sort."""
    match = _SHOWN.fullmatch(text)
    return float(match[1].replace(",", "")) * _UNITS[match[2]] if match else None
