"""From an operator's arguments, as `record_shapes=True` saves them, to problems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from convscope.errors import InputError
from convscope.rows.launches import DATA, FILTER
from convscope.values.problem import Problem

FORWARD, BACKWARD = "aten::_convolution", "aten::convolution_backward"
# The leading arguments of each operator that counts as a call.
CALLS = {
    FORWARD: "input weight bias stride padding dilation transposed output_padding groups "
    "benchmark deterministic cudnn_enabled allow_tf32",
    BACKWARD: "grad input weight bias stride padding dilation transposed output_padding "
    "groups mask",
    # These count only where they were called directly, as frozen TorchScript does.
    "aten::cudnn_convolution": "input weight padding stride dilation groups "
    "benchmark deterministic allow_tf32",
    "aten::cudnn_convolution_transpose": "input weight padding output_padding stride dilation "
    "groups benchmark deterministic allow_tf32",
    "aten::cudnn_convolution_relu": "input weight bias stride padding dilation groups",
    "aten::cudnn_convolution_add_relu": "input weight z alpha bias stride padding dilation groups",
    # Until torch 1.10, autograd called these itself.
    "aten::cudnn_convolution_backward": "input grad weight",
    "aten::cudnn_convolution_transpose_backward": "input grad weight",
}
GEOMETRY = ("stride", "padding", "dilation", "groups")
DTYPES = {
    "float": "float32",
    "c10::Half": "float16",
    "c10::BFloat16": "bfloat16",
    "double": "float64",
}

Shapes = tuple[tuple[int, ...], ...]


class SavedInputs(msgspec.Struct, frozen=True, gc=False):
    dims: Shapes = msgspec.field(name="Input Dims", default=())
    dims_in_torch_1: Shapes = msgspec.field(name="Input dims", default=())
    strides: Shapes = msgspec.field(name="Input Strides", default=())
    types: tuple[str, ...] = msgspec.field(name="Input type", default=())
    values: tuple[str, ...] = msgspec.field(name="Concrete Inputs", default=())


class CudnnSettings(NamedTuple):
    """torch.backends.cudnn's settings. Only a forward call has them among its arguments."""

    benchmark: bool = False
    deterministic: bool = False
    cudnn_enabled: bool = True
    allow_tf32: bool = True


@dataclass(frozen=True, eq=False)
class Signature:
    """What a call's arguments say. Equal arguments share one, so identity stands for equality."""

    backward: bool
    input: tuple[int, ...] = ()
    weight: tuple[int, ...] = ()
    geometry: Problem | None = None  # forward, contiguous and with default flags
    passes: tuple[str, ...] = ()  # known with the geometry
    bias: bool = False  # it is added, or its gradient is made
    flags: CudnnSettings | None = None
    input_last: bool = False  # its strides suggest channels-last
    weight_last: bool = False
    lacks_strides: bool = False
    lacks: str = ""  # why there is no geometry, to follow "N calls"

    def problem(self, pass_: str, backend: str, flags: CudnnSettings) -> Problem:
        assert self.geometry
        last = (self.input_last or self.weight_last) and not backend.startswith("cuda_depthwise")
        # Such an input is both layouts at once, so PyTorch leaves its strides as they are, and
        # the filter's pass, which does not read the weight, goes by them.
        if (
            pass_ == FILTER
            and backend == "cudnn"
            and 1 in (self.input[1], math.prod(self.input[2:]))
        ):
            last = self.input_last
        return self.geometry.replace(
            pass_=pass_,
            bias=self.bias,
            layout="channels_last" if last else "contiguous",
            deterministic=flags.deterministic,
            allow_tf32=flags.allow_tf32,
        )


def suggests_channels_last(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """As Tensor::suggest_memory_format decides it. A tensor that fits both is contiguous."""
    if len(sizes) not in (4, 5) or len(strides) != len(sizes) or not strides[1] or 0 in sizes:
        return False
    least = 0
    for axis in (1, *range(len(sizes) - 1, 1, -1), 0):
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * sizes[axis]
    return True


def _truths(text: str) -> list[bool]:
    return [word.strip().lower() in ("true", "1") for word in text.strip("[]").split(",")]


def signature_of(operator: str, arguments: SavedInputs) -> Signature:
    names, backward = CALLS[operator].split(), operator.endswith("backward")
    dims = dict(zip(names, arguments.dims or arguments.dims_in_torch_1, strict=False))
    input, weight = dims.get("input", ()), dims.get("weight", ())
    if not input or not weight:
        return Signature(backward, lacks="have no shapes. Profile with record_shapes=True")
    values = {name: text for name, text in zip(names, arguments.values, strict=False) if text}
    if not values.keys() >= {*GEOMETRY, *(["mask"] if backward else [])}:
        lacks = "have no stride or padding. record_shapes=True saves them from torch 2.1 on"
        return Signature(backward, input, weight, lacks=lacks)
    dtype = dict(zip(names, arguments.types, strict=False)).get("input", "unknown")
    transposed = "transpose" in operator or _truths(values.get("transposed", ""))[0]
    try:
        geometry = Problem.from_dict(
            {name: values[name] for name in GEOMETRY}
            | {"input": input, "weight": weight, "dtype": DTYPES.get(dtype, dtype)}
            | {"transposed": transposed}
            | {"output_padding": values.get("output_padding") if transposed else None}
        )
    except InputError as error:
        return Signature(backward, input, weight, lacks=f"are no valid problem: {str(error)[:-1]}")
    mask = _truths(values.get("mask", ""))
    wanted = zip((DATA, FILTER), mask, strict=False)
    flags = {name: _truths(values[name])[0] for name in CudnnSettings._fields if name in values}
    strides = dict(zip(names, arguments.strides, strict=False))
    return Signature(
        backward,
        input,
        weight,
        geometry,
        passes=tuple(pass_ for pass_, on in wanted if on) if backward else ("forward",),
        bias=any(mask[2:]) if backward else bool(dims.get("bias")),
        flags=CudnnSettings(**flags) if flags else None,
        input_last=suggests_channels_last(input, strides.get("input", ())),
        weight_last=suggests_channels_last(weight, strides.get("weight", ())),
        lacks_strides=not strides and len(weight) > 3,
    )
