"""A running job's recording as the bytes of its file, cheaply enough to make every second."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec

from convscope.blocks.recorder import Recorder, gpu_of, parse_row, read_row
from convscope.errors import InputError
from convscope.rows.check import Check
from convscope.rows.kernels import RowTime
from convscope.values import files, schema
from convscope.values.problem import Problem

# These go from the extension to the file as they are, and no other field is derived from them.
NUMBERS = (
    "calls",
    "benchmark_calls",
    "captured_calls",
    "replayed_calls",
    "first_step",
    "workspace",
    "planning_seconds",
)
MOST_PATTERNS = 4096
NO_ROWS = '"convolutions": []'


@dataclass(frozen=True, slots=True)
class _Row:
    source: msgspec.Raw
    time: RowTime | None
    line: bytes = b""
    gpu: str | None = None
    rejection: str | None = None


class RecordingText:
    """Gives what Recording.save would write.

    This work holds the GIL, so it skips rows that have not changed. Most of the rest differ from an
    earlier row only in their counts or their input's sizes, and are made from that one.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._rows: dict[int, _Row] = {}  # by place, which a row keeps
        self._patterns: dict[bytes, tuple[Problem, dict[str, Any]]] = {}

    def _as_saved(self, data: dict[str, Any], time: RowTime | None) -> dict[str, Any]:
        if time:
            return dict(schema.to_data(read_row(data).with_time(time)))
        sizes = data["problem"]["input"]
        key = msgspec.json.encode(
            data
            | dict.fromkeys((*NUMBERS, "check"))
            | {"problem": data["problem"] | {"input": len(sizes)}}
        )
        if key not in self._patterns:
            if len(self._patterns) >= MOST_PATTERNS:
                self._patterns.clear()
            row = read_row(data)
            self._patterns[key] = row.problem, schema.to_data(row)
        problem, pattern = self._patterns[key]
        numbers = {name: data[name] for name in NUMBERS}
        numbers["planning_seconds"] = float(data["planning_seconds"])  # the extension writes 0
        if data["check"]:
            numbers["check"] = schema.to_data(schema.from_data(Check, data["check"], "check"))
        return (
            pattern | {"check": None} | numbers | {"problem": problem.with_input(sizes).to_dict()}
        )

    def _convert(self, source: msgspec.Raw, time: RowTime | None) -> _Row:
        source = source.copy()  # or it would keep its whole snapshot alive
        data = parse_row(source)
        own = {"fingerprints": data.pop("fingerprints")}  # these too go to the file as they are
        try:
            saved = self._as_saved(data, time) | own
            line = msgspec.json.format(msgspec.json.encode(saved), indent=0)
        except InputError as error:
            return _Row(source, time, rejection=str(error))
        return _Row(source, time, line=line, gpu=gpu_of(data))

    def render(self) -> tuple[bytes, int]:
        """The file, and how many rows it has."""
        times, snapshot = self._recorder.times(), self._recorder.snapshot()
        for place, source in enumerate(snapshot.convolutions):
            before, time = self._rows.get(place), times.rows.get(place)
            if before is None or before.source != source or before.time is not time:
                self._rows[place] = self._convert(source, time)
        rows = self._rows.values()
        heading = self._recorder.without_rows(
            snapshot,
            times,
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
