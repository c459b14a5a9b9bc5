"""The names of the ranks' recordings: rank 3 of `run.json` writes `run.rank3.json`."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from pathlib import Path

LARGEST_WITHOUT_ROWS = 2**14  # bytes


def path_for(path: Path, rank: int | None, turn: int = 1) -> Path:
    """`turn` counts the processes of one launch that have had this rank."""
    if rank is None or (path.exists() and not path.is_file()):  # /dev/null or a pipe
        return path
    again = f"-{turn}" if turn > 1 else ""
    return path.with_name(f"{path.stem}.rank{rank}{again}{path.suffix}")


def _written_since(path: Path, moment: float) -> bool:
    with contextlib.suppress(OSError):
        return path.is_file() and path.stat().st_mtime >= moment
    return False


def _has_no_rows(path: Path) -> bool:
    """As from a wrapper that imports torch, before it starts the rank itself."""
    with contextlib.suppress(OSError):
        small = path.stat().st_size < LARGEST_WITHOUT_ROWS
        return small and b'"convolutions": []' in path.read_bytes()
    return False


def unused_path(path: Path, rank: int | None, since: float) -> Path:
    """A script may start its ranks twice, to fit and then to test. Neither recording is lost."""
    if rank is None:
        return path
    paths = (path_for(path, rank, turn) for turn in itertools.count(1))
    return next(found for found in paths if not _written_since(found, since) or _has_no_rows(found))


def written(path: Path, since: float = 0.0) -> dict[tuple[int, int], Path]:
    """By rank and turn, in order."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.rank(\d+)(?:-(\d+))?{re.escape(path.suffix)}")
    found = {}
    with contextlib.suppress(OSError):
        for match in filter(None, map(pattern.fullmatch, os.listdir(path.parent))):
            if _written_since(file := path.with_name(match[0]), since):
                found[int(match[1]), int(match[2] or 1)] = file
    return dict(sorted(found.items()))


def may_have_been_written(output: str, since: float) -> bool:
    """By any rank. /dev/null or a pipe does not tell."""
    path = Path(output)
    return path_for(path, 0) == path or bool(written(path, since))
