"""What a binary on disk is, and which libraries the system's loader would give it."""

from __future__ import annotations

import os
import re
import struct
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

MAGIC = b"\x7fELF\x02\x01"  # 64 bits, little-endian
LOADED, INTERPRETER, EXECUTABLE = 1, 3, 1  # PT_LOAD, PT_INTERP, PF_X
LONGEST_PATH = 4096


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    size: int


def segments(path: Path) -> list[Segment]:
    """None for a file that is no such binary."""
    if not path.is_file():
        return []
    with open(path, "rb") as file:
        header = file.read(64)
        if not header.startswith(MAGIC):
            return []
        try:
            start, count = struct.unpack("<32xQ16xH6x", header)
            file.seek(start)
            return list(map(Segment._make, struct.iter_unpack("<IIQ24xQ8x", file.read(56 * count))))
        except (struct.error, OSError, ValueError):
            return []


def code_bytes(path: Path) -> int:
    """Tells one build from another. Unlike the file's size, it survives strip and patchelf."""
    return sum(s.size for s in segments(path) if s.kind == LOADED and s.flags & EXECUTABLE)


def loader_of(path: Path) -> str | None:
    """None for a static program, and for most libraries."""
    for segment in segments(path):
        if segment.kind == INTERPRETER:
            with open(path, "rb") as file:
                file.seek(segment.offset)
                return os.fsdecode(file.read(LONGEST_PATH).partition(b"\0")[0])
    return None


def libraries_of(path: Path, environment: Mapping[str, str]) -> dict[str, Path | None]:
    """By the name that they are asked for, or None if not found. As with ldd, none of it runs."""
    loader = loader_of(path) or loader_of(Path(sys.executable)) or "ldd"
    listing = subprocess.run(
        [loader, path.resolve()],
        env={**environment, "LD_TRACE_LOADED_OBJECTS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    lines = re.findall(r"^\t(?:(.+?) => )?(.+?)(?: \(0x\w+\))?$", os.fsdecode(listing.stdout), re.M)
    return {
        name or os.path.basename(file): None if file == "not found" else Path(file)
        for name, file in lines
    }
