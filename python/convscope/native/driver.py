"""Questions for NVIDIA's driver and its management library, NVML. None makes a CUDA context."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import uuid

from convscope.values.environment import Hardware

# From cuda.h and nvml.h.
CLOCK_KHZ, MULTIPROCESSORS, INTEGRATED, MEMORY_KHZ, BUS_BITS = 13, 16, 18, 36, 37
COMPUTE_MODE, MAJOR, MINOR = 20, 75, 76
EXCLUSIVE_PROCESS = 3
NVML_CLOCK_SM = 1


class Unanswered(Exception):
    """The library is missing, or does not know. The message says which."""


_library = functools.cache(ctypes.CDLL)


def _call(function: str, *arguments: object) -> None:
    name = "libnvidia-ml.so.1" if function.startswith("nvml") else "libcuda.so.1"
    try:
        status = getattr(_library(name), function)(*arguments)
    except (OSError, AttributeError):
        raise Unanswered(f"{name} is missing") from None
    if status:
        raise Unanswered(f"{function} gave status {status}")


@functools.cache
def _nvml_device(device_uuid: str) -> ctypes.c_void_p:
    """By UUID, since NVML's numbers ignore CUDA_VISIBLE_DEVICES and CUDA's order."""
    handle = ctypes.c_void_p()
    _call("nvmlInit_v2")
    _call("nvmlDeviceGetHandleByUUID", f"GPU-{device_uuid}".encode(), ctypes.pointer(handle))
    return handle


def busy_percent(device_uuid: str) -> int:
    """How much of NVML's last period had a kernel running, of any process. Raises Unanswered."""
    gpu_and_memory = (ctypes.c_uint * 2)()
    _call("nvmlDeviceGetUtilizationRates", _nvml_device(device_uuid), gpu_and_memory)
    return int(gpu_and_memory[0])


def _attribute(device: ctypes.c_int, which: int) -> int:
    value = ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.pointer(value), which, device)
    return value.value


def compute_mode(index: int) -> int | None:
    """None if the driver cannot say, as for the CPU's negative index.

    This starts the driver, after which a fork cannot use CUDA, so it is not for a user's process.
    """
    device = ctypes.c_int()
    try:
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.pointer(device), index)
        return _attribute(device, COMPUTE_MODE)
    except Unanswered:
        return None


def is_exclusive(index: int) -> bool:
    """Whether it admits one process at a time, as many clusters' GPUs do."""
    return compute_mode(index) == EXCLUSIVE_PROCESS


def _top_mhz(device: ctypes.c_int) -> int:
    """CUDA gives a nominal clock, which a laptop's GPU can pass by half."""
    identity, top = ctypes.create_string_buffer(16), ctypes.c_uint()
    nominal = _attribute(device, CLOCK_KHZ) // 1000
    with contextlib.suppress(Unanswered):
        _call("cuDeviceGetUuid", identity, device)
        handle = _nvml_device(str(uuid.UUID(bytes=identity.raw)))
        _call("nvmlDeviceGetMaxClockInfo", handle, NVML_CLOCK_SM, ctypes.pointer(top))
    return max(nominal, top.value)


@functools.cache
def start() -> None:
    """For a process that will neither use a GPU nor fork, but asks about one."""
    with contextlib.suppress(Unanswered):
        _call("cuInit", 0)


@functools.cache
def hardware_of(name: str) -> Hardware | None:
    """Of the visible GPU, or MIG slice, with this name.

    This never starts the driver, after which a fork could not use CUDA. So it is only for a GPU
    that this process has used.
    """
    count, device, its_name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    with contextlib.suppress(Unanswered):
        _call("cuDeviceGetCount", ctypes.pointer(count))
        for index in range(count.value):
            _call("cuDeviceGet", ctypes.pointer(device), index)
            _call("cuDeviceGetName", its_name, len(its_name), device)
            # A GPU that shares the host's memory does not report that memory's real clock.
            if its_name.value == name.encode() and not _attribute(device, INTEGRATED):
                transfers = 2e3 * _attribute(device, MEMORY_KHZ)  # two for each tick
                return Hardware(
                    architecture=10 * _attribute(device, MAJOR) + _attribute(device, MINOR),
                    multiprocessors=_attribute(device, MULTIPROCESSORS),
                    mhz=_top_mhz(device),
                    gbps=round(transfers * _attribute(device, BUS_BITS) / 8e9),
                )
    return None
