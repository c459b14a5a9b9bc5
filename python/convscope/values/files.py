"""Reads files as people save them, and writes them all or not at all."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import charset_normalizer

from convscope.errors import InputError, as_input_error
from convscope.values import schema
from convscope.values.problem import FIELDS, field_name

PathLike = str | os.PathLike[str]
LARGEST_FILE = 256 * 2**20
SNIFFED_BYTES = 200
LONGEST_HEADER = 2**16
GPU_KIND = "GPU properties"
JSON, PAGE, CSV = "JSON", "page", "CSV"
FORMS = {".json": JSON, ".html": PAGE, ".htm": PAGE, ".csv": CSV}
DRAFT = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{8}\.tmp")  # a kill may leave one behind
# What editors, spreadsheets and PowerShell write, likeliest first.
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_text(path: PathLike) -> str:
    with as_input_error(f"Cannot read {path}", OSError), open(path, "rb") as file:
        too_large = os.fstat(file.fileno()).st_size > LARGEST_FILE
        data = b"" if too_large else file.read(LARGEST_FILE + 1)
    if too_large or len(data) > LARGEST_FILE:
        raise InputError(f"{path} is larger than the limit of 256 MiB.")
    # Shapes and ids look nothing like prose, so the library's own ranking would prefer mojibake.
    fits = charset_normalizer.from_bytes(data, cp_isolation=ENCODINGS, threshold=math.inf)
    found = min(fits, key=lambda fit: ENCODINGS.index(fit.encoding), default=None)
    if found is None or "\0" in (text := str(found)):
        raise InputError(f"{path} is not a text file.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return text


def parse_json(text: str, path: PathLike) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        data = dict(pairs)
        if len(data) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{path} gives {key!r} twice in one object.")
        return data

    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON; it may be damaged or cut short: {error}"
        ) from None


def read_json(path: PathLike) -> Any:
    return parse_json(read_text(path), path)


def check_writable(path: PathLike) -> None:
    """For use before long work whose result goes to `path`."""
    target = Path(os.path.realpath(path))
    # From Python 3.14, is_dir hides even a name that the system will not take.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        target.lstat()
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if not os.access(target.parent, os.W_OK) and not target.is_char_device():
        raise InputError(f"Cannot write {path}: no permission for {target.parent}.")


def _kind_held_by(path: PathLike) -> str | None:
    """One of our kinds of file, "page" for HTML, or None for anything else."""
    with open(path, "rb") as file:
        start = file.read(SNIFFED_BYTES)
    if re.match(rb"\W*<!doctype html", start, re.IGNORECASE):
        return PAGE
    # Ours say what they are at once. One that another program has rewritten is read whole.
    if match := re.match(rb'\{\s*"format": \d+,\s*"kind": "(\w+)"', start):
        return match[1].decode()
    with contextlib.suppress(InputError):
        data = read_json(path)
        return GPU_KIND if isinstance(data, dict) and "deviceName" in data else schema.kind_of(data)
    return None


def form_named_by(path: PathLike) -> str | None:
    return FORMS.get(Path(path).suffix.lower())


def _own_columns(header: str) -> set[str]:
    """Less a problem's, which vary with the rows, and which a user's list of problems has too."""
    return set(map(field_name, header.split(","))) - {*FIELDS, "alignments", ""}


def _is_same_table(path: PathLike, text: str) -> bool:
    with open(path, errors="replace") as file:
        start = file.read(LONGEST_HEADER)
    old, new = (_own_columns(table.partition("\n")[0]) for table in (start, text))
    return not start.strip() or bool(new and old == new)


def check_replaceable(path: PathLike, kind: str, text: str = "") -> None:
    """A result of this kind may replace an earlier one, and no other file.

    CSV does not say what it holds, so it is told by the header of the `text` to be written.
    """
    check_writable(path)
    form = kind if kind in (PAGE, CSV) else JSON
    if form_named_by(path) not in (None, form):
        ending = next(ending for ending, named in FORMS.items() if named == form)
        raise InputError(
            f"{path} is no name for a {kind} file. End it in {ending}. `convscope report FILE` "
            "turns a saved file into a page with -o, and prints it with --csv or --json."
        )
    with as_input_error(f"Cannot read {path}, which is in the way", OSError):
        if not os.path.isfile(path) or not os.path.getsize(path):
            return
        found = CSV if kind == CSV and _is_same_table(path, text) else _kind_held_by(path)
    if found != kind:
        what = f"a {found} file" if found else "another kind of file"
        by = "a table with other columns" if kind == CSV else f"a {kind} file"
        raise InputError(
            f"{path} is {what}, and is not replaced by {by}. "
            "Choose another name, or delete it first."
        )


def _put(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        if path.is_file():
            os.fsync(file.fileno())


def write(
    path: PathLike,
    data: bytes,
    kind: str,
    *,
    guard: Callable[[], None],
    put: Callable[[Path, bytes], None] = _put,
) -> None:
    """Every result goes to disk through here.

    `guard` raises if what is there must stay. `put` writes bytes to a path.
    """
    if kind not in (PAGE, CSV) and len(data) > LARGEST_FILE:
        raise InputError(
            f"{path} is not written: this {kind} file would be larger than the limit of "
            f"{LARGEST_FILE / 2**20:g} MiB, and could not be opened again."
        )
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    with as_input_error(f"Cannot write {path}", OSError):
        # /dev/null or a pipe must never be replaced.
        if Path(path).exists() and not Path(path).is_file() and not target.is_dir():
            put(Path(path), data)
            return
        guard()
        try:
            put(draft, data)
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str, kind: str) -> None:
    data = text.encode(errors="backslashreplace")
    write(path, data, kind, guard=lambda: check_replaceable(path, kind, text))


def dump_json(value: Any, depth: int = 2, indent: str = "") -> str:
    """Spreads the top `depth` levels over lines, so that each row is one line of a diff."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value, allow_nan=False)
    inner = indent + " "
    if isinstance(value, list):
        lines, ends = [dump_json(item, depth - 1, inner) for item in value], "[]"
    else:
        lines = [f"{json.dumps(k)}: {dump_json(v, depth - 1, inner)}" for k, v in value.items()]
        ends = "{}"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"
