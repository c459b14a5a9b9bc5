"""Opens any file that convscope saves."""

from __future__ import annotations

from convscope.errors import InputError
from convscope.values import files, schema
from convscope.values.comparison import Comparison
from convscope.values.picks import Picks
from convscope.values.recording import Recording
from convscope.values.sweep import Sweep

Saved = Recording | Comparison | Sweep | Picks
KINDS: dict[str, type[Saved]] = {
    "recording": Recording,
    "comparison": Comparison,
    "sweep": Sweep,
    "picks": Picks,
}


def load(path: files.PathLike) -> Saved:
    data = files.read_json(path)
    kind = schema.kind_of(data)
    if kind not in KINDS:
        raise InputError(f"{path} is not a recording, comparison, sweep or picks file.")
    if kind == "picks":
        return Picks.load(path)  # which also checks the ids
    return schema.from_document(KINDS[kind], kind, data, path)
