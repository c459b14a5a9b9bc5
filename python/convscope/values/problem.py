"""One pass of one convolution."""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from convscope.errors import InputError

PASSES = ("forward", "backward_data", "backward_filter")
ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "float64": 8}
LAYOUTS = ("contiguous", "channels_last")
FULL_ALIGNMENT = 32
LARGEST_SIZE = 2**40  # of any number, and of any tensor in elements

SHORT = {
    "forward": "fwd",
    "backward_data": "data",
    "backward_filter": "filter",
    "float32": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "float64": "fp64",
}
ALIASES = {short: full for full, short in SHORT.items()} | {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "contiguous_format": "contiguous",
    "channels_last_3d": "channels_last",
    "nchw": "contiguous",
    "nhwc": "channels_last",
    "dgrad": "backward_data",
    "wgrad": "backward_filter",
}
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    text = str(value).strip().lower().removeprefix("torch.").replace("-", "_")
    text = ALIASES.get(text, text)
    if text not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return text


def _flag(name: str, value: object) -> bool:
    try:
        return TRUTH[str(value).strip().lower()]
    except KeyError:
        raise InputError(f"{name} must be true or false, not {value!r}.") from None


def _number(item: Any) -> int:
    if isinstance(item, bool):
        raise TypeError
    if isinstance(item, str):
        return int(item.removesuffix(".0"))
    return int(item) if isinstance(item, float) and item.is_integer() else operator.index(item)


def whole_numbers(name: str, value: Any, least: int) -> tuple[int, ...]:
    items = (
        re.split(r"\s*[,;xX×]\s*|\s+", value.strip(" ()[],")) if isinstance(value, str) else value
    )
    try:
        numbers = tuple(map(_number, items)) if hasattr(items, "__len__") else (_number(items),)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be whole numbers, not {value!r}.") from None
    if not all(least <= number <= LARGEST_SIZE for number in numbers):
        raise InputError(f"{name} must be from {least} to 2^40, not {value!r}.")
    return numbers


def _repeated(name: str, value: Any, least: int, count: int) -> tuple[int, ...]:
    numbers = whole_numbers(name, value, least)
    if len(numbers) not in (1, count):
        wanted = "one number" if count == 1 else f"one number or {count}"
        raise InputError(f"{name} takes {wanted} here, not {value!r}.")
    return numbers * (count // len(numbers))


def _joined(numbers: Sequence[int]) -> str:
    return "x".join(map(str, numbers))


def _collapsed(numbers: Sequence[int]) -> str:
    return str(numbers[0]) if len(set(numbers)) == 1 else _joined(numbers)


@dataclass(frozen=True, init=False, eq=False)
class Problem:
    """One pass of one convolution. `input` and `weight` are shapes, as torch has them.

    stride, padding, dilation, output_padding: one number for each spatial axis.
    groups, transposed: as in torch.
    dtype: float32, float16, bfloat16 or float64. layout: contiguous or channels_last.
    alignment: bytes, for both tensors that the pass reads; or a pair, in the order input, weight,
        output.
    deterministic, allow_tf32: their defaults are constants, not torch's current flags.
    pass_: forward, backward_data or backward_filter.
    name, note: free text, which does not count in equality.
    bias: whether a forward adds one, or backward_filter also makes its gradient. None leaves it
        unsaid: such a problem runs without one, and equals both. backward_data always has None.
    """

    input: tuple[int, ...]
    weight: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    transposed: bool
    output_padding: tuple[int, ...]
    dtype: str
    layout: str
    alignment: int | tuple[int, ...]
    deterministic: bool
    allow_tf32: bool
    pass_: str
    name: str
    note: str
    bias: bool | None

    def __init__(
        self,
        input: Sequence[int] | str,
        weight: Sequence[int] | str,
        stride: int | Sequence[int] | str = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] | str = 1,
        groups: int = 1,
        transposed: bool = False,
        output_padding: int | Sequence[int] | str = 0,
        dtype: object = "float32",
        layout: object = "contiguous",
        alignment: int | Sequence[int] = FULL_ALIGNMENT,
        deterministic: bool = False,
        allow_tf32: bool = True,
        pass_: str = "forward",
        name: str = "",
        note: str = "",
        bias: bool | None = None,
    ) -> None:
        input, weight = whole_numbers("input", input, 0), whole_numbers("weight", weight, 1)
        rank = len(weight) - 2
        if rank not in (1, 2, 3):
            raise InputError(f"weight must have 3, 4 or 5 sizes, not {len(weight)}.")
        if len(input) == rank + 1:
            input = (1, *input)  # unbatched
        if len(input) != rank + 2:
            raise InputError(f"input has {len(input)} sizes, but weight has {len(weight)}.")
        stride = _repeated("stride", stride, 1, rank)
        dilation = _repeated("dilation", dilation, 1, rank)
        transposed = _flag("transposed", transposed)
        named_padding = padding.strip().lower() if isinstance(padding, str) else ""
        if named_padding == "same":
            if transposed or set(stride) != {1}:
                raise InputError("padding 'same' needs stride 1 and no transposition.")
            # PyTorch pads the input itself with whatever does not split evenly.
            totals = [d * (k - 1) for d, k in zip(dilation, weight[2:], strict=True)]
            input = (*input[:2], *(n + t % 2 for n, t in zip(input[2:], totals, strict=True)))
            padding = [total // 2 for total in totals]
        dtype = choice("dtype", dtype, tuple(ELEMENT_BYTES))
        layout = choice("layout", layout, LAYOUTS)
        pair = _repeated("alignment", alignment, 1, 2)
        if any(value & (value - 1) or value < ELEMENT_BYTES[dtype] for value in pair):
            raise InputError(
                f"alignment must be a power of two, at least {ELEMENT_BYTES[dtype]} for {dtype}."
            )
        pass_, bias = choice("pass", pass_, PASSES), None if bias is None else _flag("bias", bias)
        pair = tuple(min(value, FULL_ALIGNMENT) for value in pair)
        self.__dict__.update(
            input=input,
            weight=weight,
            stride=stride,
            padding=_repeated("padding", 0 if named_padding == "valid" else padding, 0, rank),
            dilation=dilation,
            groups=_repeated("groups", groups, 1, 1)[0],
            transposed=transposed,
            output_padding=_repeated("output_padding", output_padding, 0, rank),
            dtype=dtype,
            layout="contiguous" if dtype == "float64" else layout,  # as PyTorch gives it to cuDNN
            alignment=pair[0] if pair[0] == pair[1] else pair,
            deterministic=_flag("deterministic", deterministic),
            allow_tf32=_flag("allow_tf32", allow_tf32),
            pass_=pass_,
            name=str(name),
            note=str(note),
            bias=None if pass_ == "backward_data" else bias,
        )
        self._check_geometry()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Problem):
            return NotImplemented
        same_bias = self.bias == other.bias or None in (self.bias, other.bias)
        return same_bias and _identity(self) == _identity(other)

    def __hash__(self) -> int:
        return hash(_identity(self))

    def _check_geometry(self) -> None:
        if 0 in self.input[1:]:
            raise InputError("Only the batch size of input may be 0.")
        if self.weight[0] % self.groups:
            raise InputError(f"groups ({self.groups}) must divide weight[0] ({self.weight[0]}).")
        channels = self.weight[0] if self.transposed else self.weight[1] * self.groups
        if self.input[1] != channels:
            raise InputError(
                f"input has {self.input[1]} channels, but weight {_joined(self.weight)} with "
                f"groups={self.groups} takes {channels}."
            )
        if any(self.output_padding) and not self.transposed:
            raise InputError("output_padding is for transposed convolutions only.")
        limits = map(max, self.stride, self.dilation)
        if any(map(operator.ge, self.output_padding, limits)):
            raise InputError("output_padding must be smaller than the stride or the dilation.")
        if min(self.output[2:]) < 1:
            raise InputError(
                f"The output would be empty: the filter {_joined(self.weight[2:])} and the "
                f"padding do not fit the input {_joined(self.input[2:])}."
            )
        if max(map(math.prod, (self.input, self.weight, self.output))) > LARGEST_SIZE:
            raise InputError("A tensor may have at most 2^40 elements.")

    @property
    def output(self) -> tuple[int, ...]:
        sizes = []
        for axis, size in enumerate(self.input[2:]):
            span = self.dilation[axis] * (self.weight[axis + 2] - 1) + 1
            stride, padding = self.stride[axis], 2 * self.padding[axis]
            if self.transposed:
                sizes.append((size - 1) * stride - padding + span + self.output_padding[axis])
            else:
                sizes.append((size + padding - span) // stride + 1)
        channels = self.weight[1] * self.groups if self.transposed else self.weight[0]
        return (self.input[0], channels, *sizes)

    def replace(self, **changes: Any) -> Problem:
        return dataclasses.replace(self, **changes)

    def with_input(self, sizes: Sequence[int]) -> Problem:
        """Like `replace`, at a tenth of its cost, for the sizes of a real tensor of equal rank."""
        resized = object.__new__(Problem)
        resized.__dict__.update(self.__dict__, input=tuple(sizes))
        resized._check_geometry()
        return resized

    def to_dict(self) -> dict[str, Any]:
        data = {
            key.rstrip("_"): list(value) if isinstance(value, tuple) else value
            for key, value in self.__dict__.items()
            if value not in ("", None)
        }
        if isinstance(self.alignment, tuple):  # `alignment` is always one number in JSON
            data.update(alignment=min(self.alignment), alignments=list(self.alignment))
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Problem:
        if not isinstance(data, Mapping):
            raise InputError("A problem must be an object with input and weight.")
        given = {field_name(key): value for key, value in data.items() if value is not None}
        if len(set(map(field_name, data))) < len(data):
            raise InputError("A problem gives one of its fields twice.")
        if "alignments" in given:
            given["alignment"] = given.pop("alignments")
        if unknown := [key for key in given if key not in FIELDS]:
            known = ", ".join(name.rstrip("_") for name in FIELDS)
            raise InputError(f"A problem has no field {unknown[0]!r}. It has: {known}.")
        if missing := [key for key in ("input", "weight") if key not in given]:
            raise InputError(f"A problem needs {' and '.join(missing)}.")
        return cls(**given)

    def __str__(self) -> str:
        return f"{describe_shape(self)} {describe_setting(self)} {self.pass_}"


FIELDS = tuple(item.name for item in dataclasses.fields(Problem))
_identity = operator.attrgetter(*(name for name in FIELDS if name not in ("name", "note", "bias")))


def field_name(key: object) -> str:
    name = str(key) if key in FIELDS else re.sub(r"[\s-]+", "_", str(key).strip().lower())
    return "pass_" if name == "pass" else name


def canonical(problem: Problem) -> Problem:
    """The same for problems that differ only in a flag that means nothing to them.

    An unsaid bias becomes none, so that the results can be keys.
    """
    if problem.bias is None and problem.pass_ != "backward_data":
        problem = problem.replace(bias=False)
    if problem.allow_tf32 or problem.dtype == "float32":
        return problem
    return problem.replace(allow_tf32=True)


def site_problem(problem: Problem) -> Problem:
    """For matching one file's rows with another's, which may not say whether there is a bias."""
    return canonical(problem).replace(bias=None)


def as_text_fields(problem: Problem) -> dict[str, str]:
    """What the C++ side parses, and what the command line takes."""
    return {
        key.rstrip("_"): ",".join(map(str, value))
        if isinstance(value, tuple)
        else str(value).lower()
        for key, value in problem.__dict__.items()
        if key not in ("name", "note") and (key != "bias" or value)
    }


def describe_shape(problem: Problem) -> str:
    """`64x3x224x224 >64 k7 s2 p3`: input, output channels, kernel, and what is not default."""
    parts = [_joined(problem.input), f">{problem.output[1]}", f"k{_collapsed(problem.weight[2:])}"]
    for letter, values, default in (
        ("s", problem.stride, 1),
        ("p", problem.padding, 0),
        ("d", problem.dilation, 1),
        ("g", (problem.groups,), 1),
        ("op", problem.output_padding, 0),
    ):
        if set(values) != {default}:
            parts.append(letter + _collapsed(values))
    if problem.transposed:
        parts.append("T")
    if problem.bias:
        parts.append("+b")
    return " ".join(parts)


def describe_kind(problem: Problem) -> str:
    """`depthwise Conv2d k5 s2`: the sort of layer, whatever its channels and its input."""
    grouping = "depthwise " if is_depthwise(problem) else "grouped " * (problem.groups > 1)
    module = f"Conv{'Transpose' * problem.transposed}{len(problem.stride)}d"
    stride = f" s{_collapsed(problem.stride)}" * (set(problem.stride) != {1})
    return f"{grouping}{module} k{_collapsed(problem.weight[2:])}{stride}"


def describe_setting(problem: Problem) -> str:
    parts = [SHORT[problem.dtype]]
    if problem.layout != "contiguous":
        parts.append(problem.layout)
    if problem.dtype == "float32" and not problem.allow_tf32:
        parts.append("no-TF32")
    if problem.deterministic:
        parts.append("deterministic")
    if problem.alignment != FULL_ALIGNMENT:
        parts.append(f"aligned-{as_text_fields(problem)['alignment']}")
    return " ".join(parts)


def runnable(problem: object) -> Problem:
    """For an argument that is to be listed, timed or tuned."""
    if not isinstance(problem, Problem):
        raise InputError(f"Expected a convscope.Problem, not {type(problem).__name__}.")
    if problem.input[0] == 0:
        raise InputError("The batch is empty, so PyTorch runs no algorithm at all.")
    return problem


def is_depthwise(problem: Problem) -> bool:
    return 1 < problem.groups == problem.input[1]


def flops(problem: Problem) -> int:
    """Of the direct method, whichever algorithm runs."""
    positions = (problem.input if problem.transposed else problem.output)[2:]
    return 2 * problem.input[0] * math.prod(positions) * math.prod(problem.weight)


def bytes_touched(problem: Problem) -> int:
    """With each of the three tensors read or written once, but for what a stride steps over."""
    wide, narrow = problem.input, problem.output
    if problem.transposed:
        wide, narrow = narrow, wide
    if problem.pass_ != ("forward" if problem.transposed else "backward_data"):  # which write it
        axes = zip(wide[2:], narrow[2:], problem.weight[2:], strict=True)
        wide = (*wide[:2], *(min(size, positions * taps) for size, positions, taps in axes))
    elements = sum(map(math.prod, (wide, problem.weight, narrow)))
    return elements * ELEMENT_BYTES[problem.dtype]
