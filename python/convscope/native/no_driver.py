"""Lets cuDNN list algorithms on a machine that has no NVIDIA driver."""

from __future__ import annotations

import ctypes
import functools

from convscope.errors import Error
from convscope.native import build, recipe
from convscope.native.toolchain import toolchain

LINKED_TO_DRIVER = "libcudnn_engines_runtime_compiled.so.9"


def _load_failure() -> str:
    try:
        ctypes.CDLL(str(toolchain().libraries["cudnn"].with_name(LINKED_TO_DRIVER)))
    except OSError as error:
        return str(error)
    return ""


@functools.cache
def load_cudnn_engines() -> None:
    """Where only the driver is lacking, a library whose every function fails takes its place."""
    if not _load_failure().startswith(recipe.DRIVER):
        return
    ctypes.CDLL(str(build.built(recipe.NO_DRIVER)))
    if _load_failure():
        raise Error(
            f"cuDNN {toolchain().cudnn_version} lists algorithms only where NVIDIA's driver "
            f"({recipe.DRIVER}) is installed. Install that, or torch 2.16 or earlier."
        )
