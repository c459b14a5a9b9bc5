"""A device as users name it, and as the extension numbers it."""

from __future__ import annotations

import re

from convscope.errors import InputError

CPU = -1


def parse_device(device: object) -> int | None:
    """From a number, "cuda:1", "cpu" or a torch.device. None and "cuda" leave the GPU open."""
    text = "cuda" if device is None else str(device).strip().lower()
    if text == "cpu":
        return CPU
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", text):
        return int(match[1])
    if text != "cuda":
        raise InputError(f"{device!r} is not a device. Give a GPU's number, cuda:N or cpu.")
    return None
