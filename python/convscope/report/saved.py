"""Opens any file that convscope saves, and traces."""

from __future__ import annotations

from convscope.errors import InputError
from convscope.picks.file import Picks, picks_from_document
from convscope.results.comparison import Comparison
from convscope.results.recording import Recording, recording_from_document
from convscope.results.sweep import Sweep
from convscope.traces.stream import is_trace
from convscope.values import files, schema

Saved = Recording | Comparison | Sweep | Picks
KINDS: dict[str, type[Saved]] = {k._KIND: k for k in (Comparison, Sweep)}


def load(path: files.PathLike) -> Saved:
    """Opens a recording, comparison, sweep or picks file, or a torch.profiler trace.

    A trace, plain or gzip, becomes a Recording. This needs no GPU and no torch.
    """
    if is_trace(path):
        return Recording.load(path)
    data = files.read_json(path)
    kind = schema.kind_of(data)
    if kind == "recording":
        return recording_from_document(data, path)
    if kind == "picks":
        return picks_from_document(data, path)  # which also checks the ids
    if kind not in KINDS:
        raise InputError(
            f"{path} is not a recording, comparison, sweep or picks file, "
            "nor a trace by torch.profiler."
        )
    return schema.from_document(KINDS[kind], kind, data, path)
