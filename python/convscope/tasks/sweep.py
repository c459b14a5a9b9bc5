"""Sweep: PyTorch's pick and its time, over a grid of problems."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from convscope.bench import client
from convscope.bench.remote import timing_bench
from convscope.errors import InputError
from convscope.progress import progress
from convscope.results.problem_files import Job
from convscope.results.sweep import Point, Sweep
from convscope.search.observing import fill_in_times, observe
from convscope.search.search import Search
from convscope.values.problem import FIELDS, Problem, field_name, flops, is_depthwise, runnable
from convscope.values.table import Interrupted

SHAPE_FIELDS = ("batch", "channels", "in_channels", "out_channels", "size", "kernel")
OWN_FIELDS = tuple(name.rstrip("_") for name in FIELDS if name not in ("name", "note"))
CHANNEL_FIELDS = {"channels", "in_channels", "out_channels", "groups", "transposed"}
MOST_POINTS = 2000
# Time may stay level as work grows, or grow with it. Outside that band by this factor is a jump.
JUMP_FACTOR = 1.2
SMALLEST_JUMP_US = 1.0


def _as_text(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _variation(field: str, given: object) -> tuple[str, list[str]]:
    """From values, or from text: `1,3,5`, `32x32,32x64` or `8:64:8` (first, last, step)."""
    name = field_name(field).rstrip("_")
    if isinstance(given, Iterable) and not isinstance(given, str):
        given = ",".join(map(_as_text, itertools.islice(given, MOST_POINTS + 1)))
    listed = str(given)
    if name not in (*SHAPE_FIELDS, *OWN_FIELDS):
        raise InputError(
            f"Cannot vary {name!r}. Choose from: {', '.join(SHAPE_FIELDS + OWN_FIELDS)}."
        )
    values: list[str] = []
    for item in filter(None, map(str.strip, listed.split(","))):
        if ":" not in item:
            values.append(item)
            continue
        span = re.fullmatch(r"(\d{1,12}):(\d{1,12})(?::([1-9]\d{0,11}))?", item)
        if not span:
            raise InputError(f"{item!r} is not a range. Write first:last or first:last:step.")
        values += map(
            str, range(int(span[1]), int(span[2]) + 1, int(span[3] or 1))[: MOST_POINTS + 1]
        )
    if not values:
        raise InputError(f"No values are given for {name}. Write, say, {name}=1,2,4.")
    return name, values


def vary(base: Problem, values: Mapping[str, str]) -> Problem:
    changes: dict[str, Any] = {field_name(k): v for k, v in values.items() if k not in SHAPE_FIELDS}
    data: list[Any] = re.split("[xX]", changes["input"]) if "input" in changes else list(base.input)
    weight: list[Any] = (
        re.split("[xX]", changes["weight"]) if "weight" in changes else list(base.weight)
    )
    data[0] = values.get("batch", data[0])
    for shape, name in ((data, "size"), (weight, "kernel")):
        if name in values:
            sizes = re.split("[xX]", values[name])
            shape[2:] = sizes * (len(shape) - 2) if len(sizes) == 1 else sizes

    if CHANNEL_FIELDS & set(values) and "weight" not in values:
        try:
            inputs = int(values.get("in_channels", values.get("channels", data[1])))
            outputs = int(values.get("out_channels", values.get("channels", base.output[1])))
            depthwise = is_depthwise(base)  # it stays so
            groups = int(values.get("groups", inputs if depthwise else base.groups))
        except ValueError:
            raise InputError("Channels and groups must be whole numbers.") from None
        if groups < 1 or inputs % groups or outputs % groups:
            raise InputError(f"{groups} groups do not divide {inputs} and {outputs} channels.")
        transposed = Problem(
            (1, 1, 1), (1, 1, 1), transposed=changes.get("transposed", base.transposed)
        ).transposed
        data[1], changes["groups"] = inputs, groups
        weight[:2] = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    return runnable(base.replace(**changes | {"input": data, "weight": weight}))


def mark_changes(points: Sequence[Point]) -> None:
    """Each point is set against the one before it that differs in the last field only."""
    timed = [point for point in points if point.time_us and point.problem]
    for before, after in itertools.pairwise(timed):
        if list(before.values.values())[:-1] != list(after.values.values())[:-1]:
            continue
        assert before.problem and after.problem and before.time_us and after.time_us
        work, time = flops(after.problem) / flops(before.problem), after.time_us / before.time_us
        in_step = min(work, 1) / JUMP_FACTOR <= time <= max(work, 1) * JUMP_FACTOR
        after.switch = after.algorithm != before.algorithm
        after.jump = not in_step and abs(after.time_us - before.time_us) > SMALLEST_JUMP_US


def sweep(
    problem: Problem,
    variations: Mapping[str, object],
    *,
    benchmark: bool = False,
    device: object = None,
) -> Sweep:
    """Observes and times PyTorch's pick for every combination of values, the last field fastest.

    `variations` is like {"kernel": [1, 3, 5], "batch": range(8, 65, 8)}. Its fields are batch,
    channels, in_channels, out_channels, size, kernel, and a problem's own. `benchmark` turns
    PyTorch's autotuner on. After Ctrl-C, the KeyboardInterrupt has the part that was done as
    `finished`.
    """
    base = runnable(problem)
    if not isinstance(variations, Mapping) or not variations:
        raise InputError('Give fields and their values to vary, such as {"kernel": [1, 3, 5]}.')
    grid = dict(itertools.starmap(_variation, variations.items()))
    if len(grid) < len(variations):
        raise InputError("Give each field once, with all its values.")
    if math.prod(map(len, grid.values())) > MOST_POINTS:
        raise InputError(f"A sweep may have at most {MOST_POINTS} points.")
    points = [
        Point(dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())
    ]
    for point in points:
        try:
            point.problem = vary(base, point.values)
        except InputError as error:
            point.detail = str(error)
    if not any(point.problem for point in points):
        raise InputError(f"No point of the sweep is a convolution. {points[0].detail}")
    with client.borrow(device) as worker:
        result = Sweep(worker.environment, base, list(grid), bool(benchmark))
        try:
            for point in progress(points, "Sweeping"):
                if point.problem:
                    with timing_bench(worker, Job(point.problem)) as bench:
                        search = Search(bench)
                        choice = observe(search, benchmark=result.benchmark)
                        fill_in_times(search, [choice], rounds=2)
                    point.algorithm = choice.algorithm
                    point.time_us, point.spread_us = choice.time_us, choice.spread_us
                    remarks = filter(None, [choice.detail, *search.remarks()])
                    point.detail = " ".join(remarks) or None
                result.points.append(point)
        except KeyboardInterrupt:
            raise Interrupted(result) from None
        finally:
            mark_changes(result.points)
    return result
