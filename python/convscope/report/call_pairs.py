"""Which call of one checked recording is which of another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from convscope.results.recording import Recording
from convscope.results.recording_table import of_several_models
from convscope.rows.fingerprints import Fingerprints
from convscope.rows.row import Convolution
from convscope.values.layer_names import plain_name


class LoggedCall(NamedTuple):
    """`site` is the layer and pass, whatever the size, type and layout of its input."""

    row: Convolution
    site: Hashable
    prints: Fingerprints

    @property
    def operands(self) -> dict[str, object]:
        """Equal fingerprints are equal tensors only in one shape and type."""
        problem = self.row.problem
        shapes = {"input": problem.input, "grad_output": problem.output}
        return {
            name: (fingerprint, shapes.get(name), problem.dtype)
            for name, fingerprint in self.prints.operands.items()
        }


Pair = tuple[LoggedCall, LoggedCall]


def logged_calls(recording: Recording) -> list[LoggedCall]:
    """In the order of execution."""
    several_models = of_several_models(recording)
    devices = sorted({row.device or "" for row in recording})
    calls = []
    for row in recording:
        p = row.problem
        site = (
            row.model if several_models else None,
            row.layer and plain_name(row.layer),
            devices.index(row.device or ""),
            (p.pass_, p.weight, p.stride, p.padding, p.dilation, p.groups, p.transposed),
        )
        calls += [LoggedCall(row, site, Fingerprints.parse(t, p)) for t in row.fingerprints]
    return sorted(calls, key=lambda call: call.prints.order)


def compiled_alike(first: Recording, second: Recording) -> bool:
    one, other = ({row.layer for row in rows if row.compiled} for rows in (first, second))
    return one == other


def _before_capture(calls: list[LoggedCall]) -> list[LoggedCall]:
    """A capture runs nothing, so what follows it is out of step with a run that has none."""
    captures = (i for i, c in enumerate(calls) if c.row.captured_calls and not c.prints.results)
    return calls[: next(captures, None)]


def _numbered(calls: list[LoggedCall], within_steps: bool) -> dict[Hashable, LoggedCall]:
    seen: Counter[Hashable] = Counter()
    numbered: dict[Hashable, LoggedCall] = {}
    for call in calls:
        group = call.site, call.prints.step if within_steps else 0
        seen[group] += 1
        numbered[group, seen[group]] = call
    return numbered


def _without_doubtful(pairs: list[Pair], sides: list[list[LoggedCall]]) -> list[Pair]:
    """For calls that a compiler may have reordered or dropped, or taken the bias out of."""

    def convolved(call: LoggedCall) -> Hashable:
        return call.site, *(value for name, value in call.operands.items() if name != "bias")

    matched = [pair for pair in pairs if convolved(pair[0]) == convolved(pair[1])]
    settled = [{pair[i].prints.order for pair in matched} for i in range(2)]
    left = [{convolved(c) for c in sides[i] if c.prints.order not in settled[i]} for i in range(2)]
    return [
        (a, b)
        for a, b in pairs
        if (
            a.operands.keys() == b.operands.keys()
            if a.prints.order in settled[0]
            else convolved(a) not in left[1] and convolved(b) not in left[0]
        )
    ]


def paired_calls(first: Recording, second: Recording) -> list[Pair]:
    """Those with fingerprints on both sides, in the first one's order.

    A site's nth call in a step is paired with its nth call in that step, so an extra call, as a
    checkpoint makes, does not shift the rest. Compiled code may count other steps than eager code,
    so between the two a site's calls are counted from the start.
    """
    sides = [logged_calls(first), logged_calls(second)]
    one, other = (any(row.captured_calls for row in rows) for rows in (first, second))
    if one != other:
        sides = list(map(_before_capture, sides))
    alike = compiled_alike(first, second)
    ours, theirs = (_numbered(calls, within_steps=alike) for calls in sides)
    pairs = [(call, theirs[key]) for key, call in ours.items() if key in theirs]
    pairs = [(a, b) for a, b in pairs if a.prints.results and b.prints.results]
    return pairs if alike else _without_doubtful(pairs, sides)
