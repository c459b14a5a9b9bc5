"""From the kernels that calls launched to the times of rows and of a step.

Device time is the union of kernels' intervals. Kernels that run at once share that time equally,
so kernels add up to their row, and rows to the total.
"""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from convscope.rows.kernels import Kernel, RowTime
from convscope.rows.launches import KernelLaunch, divide
from convscope.rows.row import Step
from convscope.values.words import KernelKind

DIGITS = 4  # profilers give nanoseconds, and a mean gets one digit more


class TimedCall(NamedTuple):
    """One call of a convolution operator.

    rows: for each pass that it ran, the place of that pass's row. A backward call may have two.
    launches: in the order in which the host made them.
    """

    rows: Mapping[str, int]
    launches: Sequence[KernelLaunch]


def shared_us(starts: ArrayLike, ends: ArrayLike) -> NDArray[np.float64]:
    """Each interval's share of the union of them all."""
    edges = np.concatenate([np.asarray(starts, np.float64), np.asarray(ends, np.float64)])
    count = len(edges) // 2
    order = np.argsort(edges, kind="stable")
    running = np.cumsum(np.where(order < count, 1, -1))[:-1]
    slices = np.where(running > 0, np.diff(edges[order]) / np.maximum(running, 1), 0)
    # A clock that runs at 1/n while n intervals are open, read at every edge.
    clock = np.zeros(len(edges))
    clock[order[1:]] = np.cumsum(slices)
    return clock[count:] - clock[:count]


def union_us(starts: ArrayLike, ends: ArrayLike) -> float:
    """How long at least one of the intervals was open."""
    return round(float(shared_us(starts, ends).sum()), DIGITS)


def row_times(calls: Iterable[TimedCall]) -> dict[int, RowTime]:
    """Reads `calls` once, and keeps 24 bytes for each launch.

    A call whose kernels the profiler lost is left out of the means, as is a row of such calls.
    """
    slots: dict[tuple[int, str, KernelKind], int] = {}
    patterns: dict[int, Counter[tuple[int, ...]]] = {}
    starts, ends, devices, slot_of = array("d"), array("d"), array("i"), array("i")
    for call in calls:
        if not call.rows or not call.launches:
            continue
        for pass_, launches in divide(call.launches, call.rows).items():
            row = call.rows[pass_]
            used = tuple(slots.setdefault((row, k.name, k.kind), len(slots)) for k in launches)
            patterns.setdefault(row, Counter())[used] += 1
            slot_of.extend(used)
            for launch in launches:
                starts.append(launch.start_us)
                ends.append(launch.end_us)
                devices.append(launch.device)
    shares = np.zeros(len(starts))
    for device in set(devices):
        here = np.asarray(devices) == device
        shares[here] = shared_us(np.asarray(starts)[here], np.asarray(ends)[here])
    totals: list[float] = np.bincount(np.asarray(slot_of), shares, len(slots)).tolist()
    labels = [(name, kind) for _, name, kind in slots]
    return {row: _row_time(counts, labels, totals) for row, counts in patterns.items()}


def _row_time(
    patterns: Counter[tuple[int, ...]], labels: list[tuple[str, KernelKind]], totals: list[float]
) -> RowTime:
    calls = patterns.total()
    launches: Counter[int] = Counter()
    for pattern, count in patterns.items():
        for slot in pattern:
            launches[slot] += count

    def kernel(slot: int, count: float) -> Kernel:
        time_us = round(totals[slot] * count / launches[slot], DIGITS)
        return Kernel(
            *labels[slot], int(count) if count % 1 == 0 else round(count, DIGITS), time_us
        )

    kernels = tuple(kernel(slot, count / calls) for slot, count in launches.items())
    # Among equally common calls the latest wins, since tuning comes first. A pass that was given
    # no kernels says nothing.
    usual = max(reversed(patterns), key=lambda pattern: patterns[pattern] if pattern else 0)
    return RowTime(
        calls,
        round(sum(k.time_us for k in kernels), DIGITS),
        kernels,
        tuple(kernel(slot, count) for slot, count in Counter(usual).items()),
    )


def typical_step(steps: Iterable[Step]) -> Step | None:
    """The median by wall time. It is a step that really ran, so its figures fit together."""
    ranked = sorted(steps, key=lambda step: step.wall_us)
    return ranked[(len(ranked) - 1) // 2] if ranked else None
