"""A GPU in exclusive-process mode, as many clusters have, admits one process at a time."""

from __future__ import annotations

import ctypes

# From the driver's cuda.h.
ATTRIBUTE_COMPUTE_MODE = 20
MODE_EXCLUSIVE_PROCESS = 3

TWO_STEPS = (
    "The GPU is in exclusive-process mode, so nothing can be timed while a job or another command "
    "is using it. Take two steps: save a recording, as with `convscope run -o run.json SCRIPT`, "
    "and once that has ended give run.json to `convscope tune`, `compare` or `find`."
)


def compute_mode(device: int) -> int | None:
    """None if the driver cannot say.

    This makes no context. But it does start the driver, after which a fork cannot use CUDA, so it
    is for our own processes and not for a user's.
    """
    handle, mode = ctypes.c_int(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        failed = (
            driver.cuInit(0)
            or driver.cuDeviceGet(ctypes.byref(handle), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(mode), ATTRIBUTE_COMPUTE_MODE, handle)
        )
    except (OSError, AttributeError):
        return None
    return None if failed else mode.value


def is_exclusive(device: int) -> bool:
    """A negative device is the CPU, which the driver does not know."""
    return compute_mode(device) == MODE_EXCLUSIVE_PROCESS
