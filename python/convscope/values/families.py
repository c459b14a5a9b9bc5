"""Problems that differ only in batch and spatial size, and how far apart two such sizes are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from convscope.values.problem import Problem, describe_shape

T = TypeVar("T")
Size = tuple[int, ...]  # an input's shape

# Up to this many sizes of one layer are each tuned, and each printed.
FEW_SIZES = 8
# A pick says nothing of a size that is further than this. See `distance`.
REACH = 4.0


def family_of(problem: Problem) -> Hashable:
    p = problem
    return (
        (p.weight, p.stride, p.padding, p.dilation, p.groups, p.transposed, p.output_padding),
        (p.dtype, p.layout, p.alignment, p.deterministic, p.allow_tf32 or p.dtype != "float32"),
        (p.pass_, bool(p.bias)),
    )


def by_family(items: Iterable[T], problem_of: Callable[[T], Problem]) -> dict[Hashable, list[T]]:
    families: dict[Hashable, list[T]] = {}
    for item in items:
        families.setdefault(family_of(problem_of(item)), []).append(item)
    return families


def distance(one: Size, other: Size) -> float:
    """The axes' ratios, multiplied: twice the batch and half the width is 4 away."""
    return math.prod(map(max, one, other)) / max(math.prod(map(min, one, other)), 1)


def spanning(sizes: Sequence[Size]) -> list[Size]:
    """The smallest and the largest, and what it takes to bring the rest within reach of one."""
    chosen = list(dict.fromkeys((min(sizes, key=math.prod), max(sizes, key=math.prod))))
    gaps = {size: min(distance(size, other) for other in chosen) for size in sizes}
    while len(chosen) < FEW_SIZES and gaps[furthest := max(gaps, key=gaps.__getitem__)] > REACH:
        chosen.append(furthest)
        gaps = {size: min(gap, distance(size, furthest)) for size, gap in gaps.items()}
    return chosen


def describe_range(problem: Problem, sizes: Iterable[Size]) -> str:
    """`1x512x(80-900) >256 k7`, for these sizes of the problem's family."""
    ends = [(min(axis), max(axis)) for axis in zip(*sizes, strict=True)]
    shape = "x".join(str(low) if low == high else f"({low}-{high})" for low, high in ends)
    return f"{shape} {describe_shape(problem).partition(' ')[2]}"
