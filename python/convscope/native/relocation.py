"""Lets a finished binary run in another place, with no compiler or linker.

Only its search path (RPATH) ties it to where it was built. The recipe links that with room to
spare, so it can be overwritten.
"""

from __future__ import annotations

import os
import re
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from convscope.errors import Error
from convscope.native.toolchain import Toolchain, loaded_libraries

ORIGIN = "$ORIGIN"  # the binary's own folder
ROOMY_ORIGIN = ORIGIN + "/" * 2000  # the loader drops the slashes
DYNAMIC_SECTION, RPATH = 6, 15  # SHT_DYNAMIC, DT_RPATH
SYSTEM_LIBRARIES = ("libc.so", "libc-", "libm.so", "libm-", "libstdc++.so", "libgcc_s")
SYSTEM_VERSION = re.compile(rb"\0((?:GLIBC|GLIBCXX|CXXABI|GCC)_[\d.]+)(?=\0)")


class _Names(NamedTuple):
    """The names that the loader reads: of libraries, symbols and their versions."""

    text: bytes
    offset: int  # in the file
    rpath: int | None  # in the text


def _read(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def _names_in(binary: Path) -> _Names:
    with open(binary, "rb") as file:
        try:
            start, count = struct.unpack("<40xQ12xH2x", file.read(64))
            sections = list(struct.iter_unpack("<4xI16xQQI20x", _read(file, start, 64 * count)))
            _, offset, size, link = next(s for s in sections if s[0] == DYNAMIC_SECTION)
            entries = dict(struct.iter_unpack("<qQ", _read(file, offset, size)))
            _, offset, size, _ = sections[link]
        except (struct.error, StopIteration, IndexError):
            raise Error(f"{binary} is damaged. Install or build it again.") from None
        return _Names(_read(file, offset, size), offset, entries.get(RPATH))


def _library_folders(chain: Toolchain) -> list[Path]:
    folders = [*(path.parent for path in chain.libraries.values()), chain.torch_folder / "lib"]
    return list(dict.fromkeys(folder.resolve() for folder in folders))


def search_path(chain: Toolchain, installed_in: Path | None = None) -> list[str]:
    """For a binary `installed_in` a folder, what lies in the environment is named from there."""
    roots = Path(sys.prefix).resolve(), chain.torch_folder.resolve().parent
    return [
        f"{ORIGIN}/{os.path.relpath(folder, installed_in.resolve())}"
        if installed_in and any(map(folder.is_relative_to, roots))
        else str(folder)
        for folder in _library_folders(chain)
    ]


def set_search_path(binary: Path, folders: Iterable[str]) -> None:
    """In place, so the binary must be a copy that nobody has loaded."""
    text, offset, rpath = _names_in(binary)
    if rpath is None:
        return
    held = re.compile(rb"[^\0]*\0+").match(text, rpath)
    new = os.fsencode(":".join([ORIGIN, *folders]))
    if not held or len(new) >= len(held[0]):
        raise Error("The path of torch's folder is too long. Install torch at a shorter one.")
    with open(binary, "r+b") as file:
        file.seek(offset + rpath)
        file.write(new.ljust(len(held[0]), b"\0"))


def finds_libraries(binary: Path, chain: Toolchain) -> bool:
    """Whether its search path leads to the libraries that this torch uses, and nowhere else."""
    text, _, rpath = _names_in(binary)
    if rpath is None:
        return True
    folders = os.fsdecode(text[rpath : text.index(0, rpath)]).split(":")[1:]
    found = [Path(folder.replace(ORIGIN, str(binary.parent))).resolve() for folder in folders]
    return found == _library_folders(chain)


def system_lacks(binary: Path) -> list[str]:
    """The versions of the C and C++ libraries that it needs, and this system is too old for."""
    needed = set(SYSTEM_VERSION.findall(_names_in(binary).text))
    for library in (path for stem in SYSTEM_LIBRARIES for path in loaded_libraries(stem)):
        if library.exists():  # an upgrade may have replaced it
            needed -= set(SYSTEM_VERSION.findall(_names_in(library).text))
    return sorted(version.decode() for version in needed)
