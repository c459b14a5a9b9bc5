"""Loads and saves the compiled kernels that travel with picks: see csrc/gpu/kernel_file.h."""

from __future__ import annotations

import os

from convscope.errors import InputError, as_input_error
from convscope.native import extension
from convscope.values import files

KIND = "kernels"
FIRST_WORDS = b"convscope kernels "


def load(path: files.PathLike) -> None:
    if not isinstance(path, str | os.PathLike) or b"\0" in os.fsencode(path):
        raise InputError(f"kernels must be the path of a file, not {path!r}.")
    if refusal := os.fsdecode(extension.module.load_kernel_file(os.fsencode(path))):
        raise InputError(refusal)


def check_replaceable(path: files.PathLike) -> None:
    files.check_writable(path)
    if files.form_named_by(path):
        raise InputError(f"{path} is no name for a kernels file. End it in .kernels.")
    if not os.path.isfile(path):
        return
    unreadable = as_input_error(f"Cannot read {path}, which is in the way", OSError)
    with unreadable, open(path, "rb") as file:
        start = file.read(len(FIRST_WORDS))
    if start not in (b"", FIRST_WORDS):
        raise InputError(
            f"{path} is another kind of file, and is not replaced by a kernels file. "
            "Choose another name, or delete it first."
        )


def save(path: files.PathLike, data: bytes) -> None:
    files.write(path, data, KIND, guard=lambda: check_replaceable(path))
