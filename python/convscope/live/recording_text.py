"""A running job's recording as the bytes of its file, cheaply enough to make every second."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import msgspec

from convscope.errors import InputError
from convscope.live.recorder import Recorder, gpu_of, parse_row, read_row
from convscope.values import files, schema

# These go from the extension to the file as they are.
COUNTS = ("calls", "benchmark_calls", "captured_calls")
NO_ROWS = '"convolutions": []'


@dataclass(frozen=True, slots=True)
class _Row:
    source: msgspec.Raw
    line: bytes
    gpu: str | None
    rejection: str | None = None


def _line(data: dict[str, Any]) -> bytes:
    return json.dumps(data, allow_nan=False).encode()


def _convert(source: msgspec.Raw, before: _Row | None) -> _Row:
    data = parse_row(source)
    if before and not before.rejection:
        counts = {key: data[key] for key in COUNTS}
        if parse_row(before.source) | counts == data:
            line = _line(json.loads(before.line) | counts)
            return _Row(source=source.copy(), line=line, gpu=before.gpu)
    try:
        line = _line(schema.to_data(read_row(data)))
    except InputError as error:
        return _Row(source=source.copy(), line=b"", gpu=None, rejection=str(error))
    return _Row(source=source.copy(), line=line, gpu=gpu_of(data))


class RecordingText:
    """Gives what Recording.save would write. All of this holds the GIL, so it works only on rows
    that have changed, and checks a row again only if more than its counts have.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._rows: dict[int, _Row] = {}  # by place, which a row keeps

    def render(self) -> tuple[bytes, int]:
        """The file, and how many rows it has."""
        snapshot = self._recorder.snapshot()
        for place, source in enumerate(snapshot.convolutions):
            before = self._rows.get(place)
            if before is None or before.source != source:
                self._rows[place] = _convert(source, before)
        rows = self._rows.values()
        heading = self._recorder.without_rows(
            snapshot,
            gpus=[row.gpu for row in rows if row.gpu],
            rejections=[row.rejection for row in rows if row.rejection],
        )
        text = files.dump_json(heading.to_dict()) + "\n"
        lines = [row.line for row in rows if not row.rejection]
        if not lines:
            return text.encode(), 0
        start, _, end = (part.encode() for part in text.partition(NO_ROWS))
        parts = (start, b'"convolutions": [\n  ', b",\n  ".join(lines), b"\n ]", end)
        return b"".join(parts), len(lines)
