"""Inductor's C++ wrapper, and so AOTInductor, calls a C function for each backward."""

import ctypes
from pathlib import Path

import pytest
import torch

import convscope
from convscope import Problem
from helpers import assert_close, reference, tensors_for

PROBLEM = Problem((4, 6, 9, 9), (8, 6, 3, 3), padding=1)


def backward_by_shim(x, w, grad):
    device = x.device.type
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"libtorch_{device}.so"))
    ctypes.pythonapi.PyCapsule_GetPointer.restype = ctypes.c_void_p
    ctypes.pythonapi.PyCapsule_New.restype = ctypes.py_object

    def numbers(*values, kind=ctypes.c_int64):
        return (kind * len(values))(*values), ctypes.c_int64(len(values))

    capsules = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors([grad, x, w])
    handles = [ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(c), None) for c in capsules]
    bias_sizes, results = numbers(w.shape[0]), [ctypes.c_void_p() for _ in range(3)]
    status = getattr(library, f"aoti_torch_{device}_convolution_backward")(
        *map(ctypes.c_void_p, handles),
        ctypes.byref(ctypes.cast(bias_sizes[0], ctypes.c_void_p)),
        bias_sizes[1],
        *numbers(*PROBLEM.stride),
        *numbers(*PROBLEM.padding),
        *numbers(*PROBLEM.dilation),
        ctypes.c_int32(PROBLEM.transposed),
        *numbers(*PROBLEM.output_padding),
        ctypes.c_int64(PROBLEM.groups),
        *numbers(1, 1, 1, kind=ctypes.c_int32),
        *map(ctypes.byref, results),
    )
    assert status == 0
    made = [ctypes.pythonapi.PyCapsule_New(result, None, None) for result in results]
    return torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs([*made, *capsules])[:3]


@pytest.mark.both_ends
def test_its_backward_is_seen_and_steered(device):
    x, w, _, grad = tensors = tensors_for(PROBLEM, device)
    expected = reference(PROBLEM, tensors)
    with convscope.record() as recording:
        free = backward_by_shim(x, w, grad)
        with convscope.force("route:split_batch_2", check=False):
            steered = backward_by_shim(x, w, grad)
    assert [(row.pass_, row.calls, row.chosen == "forced") for row in recording] == [
        (pass_, 1, forced)
        for forced in (False, True)
        for pass_ in ("backward_data", "backward_filter")
    ]
    for gradients in (free, steered, backward_by_shim(x, w, grad)):
        assert_close(PROBLEM, [expected[0].to(device), *gradients], expected)
