"""A trace file as batches of events, so that the whole of it is never in memory."""

from __future__ import annotations

import contextlib
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, TextIO, cast

import msgspec

from convscope.errors import InputError
from convscope.values.files import PathLike

LARGEST_TRACE = 8 * 2**30  # once unpacked
BATCH = 2**20  # characters
LARGEST_HEAD = 4 * 2**20  # what may stand before the events
LARGEST_PIECE = 32 * 2**20  # one event, or what stands after the events
CUT_ATTEMPTS = 4
GZIP_MAGIC = b"\x1f\x8b"

_EVENTS_KEY = re.compile(r'"traceEvents"\s*:\s*\[')
_BARE_EVENTS = re.compile(r'\s*\[(?=\s*\{(?:[^{}]|\{[^{}]*\})*?"ph"\s*:)')
_BETWEEN_EVENTS = re.compile(r"\}\s*,\s*(?=\{)")
# The profiler writes these as they come, although JSON has no place for them.
_NOT_FINITE = re.compile(r'(?<=":)\s*-?(inf(inity)?|nan)(?=\s*[,}])', re.I)
_CONTROL = re.compile(r"[\x00-\x1f]")


class TraceEvent(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str = ""
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")  # most are never needed


class TracedGpu(msgspec.Struct):
    id: int = 0
    name: str | None = None


class Batch(msgspec.Struct):
    """Only the last one has what the file holds besides events."""

    events: list[TraceEvent] = msgspec.field(name="traceEvents")
    schema_version: int | str | None = msgspec.field(name="schemaVersion", default=None)
    devices: list[TracedGpu] = msgspec.field(name="deviceProperties", default_factory=list)
    cuda_runtime_version: int | None = None


_BATCH = msgspec.json.Decoder(Batch, strict=False)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[TextIO]:
    try:
        with open(path, "rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == GZIP_MAGIC else file
            encoding = json.detect_encoding(data.peek(4)[:4])
            yield io.TextIOWrapper(cast(BinaryIO, data), encoding, errors="replace", newline="")
    except EOFError:
        raise InputError(f"{path} is cut short: its compressed data ends early.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{path} is damaged, and cannot be unpacked: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _start_of_events(head: str) -> re.Match[str] | None:
    return _BARE_EVENTS.match(head, 0, 4096) or _EVENTS_KEY.search(head)


def is_trace(path: PathLike) -> bool:
    """Whether this is for the trace reader, as every gzip file is: none of ours is packed."""
    if not os.path.isfile(path):  # looking into a pipe would empty it
        return False
    with _opened(path) as text:
        packed = isinstance(text.buffer, gzip.GzipFile)
        return packed or bool(_start_of_events(text.read(LARGEST_HEAD)))


def _decode(document: str) -> Batch:
    try:
        return _BATCH.decode(document)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return _BATCH.decode(_CONTROL.sub(" ", _NOT_FINITE.sub("null", document)))


def _first_events(text: str) -> tuple[Batch, int] | None:
    """About a batch of whole events, and where the next begins.

    `},{` may also stand in a name, or in an event's arguments. Text cut there is not valid JSON.
    """
    place = min(BATCH, len(text) // 2)
    for _ in range(CUT_ATTEMPTS):
        if not (cut := _BETWEEN_EVENTS.search(text, place)):
            return None
        try:
            return _decode(f'{{"traceEvents":[{text[: cut.start()]}}}]}}'), cut.end()
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            place = cut.end() + (len(text) - cut.end()) // 8
    return None


def _too_large(path: PathLike) -> InputError:
    return InputError(
        f"{path} is larger than the limit of {LARGEST_TRACE / 2**30:g} GiB for an unpacked trace. "
        "Profile fewer steps."
    )


def _batches(file: TextIO, path: PathLike) -> Iterator[Batch]:
    text = file.read(LARGEST_HEAD)
    if not (start := _start_of_events(text)):
        raise InputError(f"{path} is not a torch.profiler trace: it has no traceEvents.")
    head, size, text = text[: start.end()], len(text), text[start.end() :]
    while more := file.read(BATCH):
        text, size = text + more, size + len(more)
        if size > LARGEST_TRACE:
            raise _too_large(path)
        while len(text) > 2 * BATCH and (found := _first_events(text)):
            yield found[0]
            text = text[found[1] :]
        if len(text) > LARGEST_PIECE:
            raise msgspec.DecodeError
    # What is left makes a whole file with the head, whichever side of the events its keys are on.
    bare = start.re is _BARE_EVENTS
    yield _decode(f'{{"traceEvents":[{text}}}' if bare else head + text)


def batches(path: PathLike) -> Iterator[Batch]:
    with _opened(path) as file:
        if os.path.getsize(path) > LARGEST_TRACE:
            raise _too_large(path)
        try:
            yield from _batches(file, path)
        except msgspec.ValidationError as error:
            what = re.sub(r"\[\d+\]", "[]", str(error))  # its count starts anew in each batch
            raise InputError(f"{path} is not a torch.profiler trace: {what}.") from None
        except (msgspec.DecodeError, RecursionError):
            raise InputError(
                f"{path} is cut short or damaged: its events are not valid JSON. Export it again."
            ) from None
