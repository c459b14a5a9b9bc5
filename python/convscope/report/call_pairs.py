"""Which call of one checked recording is which of another."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable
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

    @property
    def content(self) -> Hashable:
        return self.site, *self.operands.items()


Pair = tuple[LoggedCall, LoggedCall]
GroupOf = Callable[[LoggedCall], Hashable]


def _logged_calls(recording: Recording, several_models: bool) -> list[LoggedCall]:
    # GPUs come first, so that a stray call on the CPU in one run does not renumber them.
    devices = sorted({row.device or "" for row in recording}, key=lambda d: (d == "cpu", d))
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


def _sides(*recordings: Recording) -> list[list[LoggedCall]]:
    """Of each, in the order of execution."""
    several_models = any(map(of_several_models, recordings))
    return [_logged_calls(recording, several_models) for recording in recordings]


def compiled_alike(first: Recording, second: Recording) -> bool:
    one, other = ({row.layer for row in rows if row.compiled} for rows in (first, second))
    return one == other


def trains_on(recording: Recording, call: LoggedCall) -> bool:
    """A backward was logged in the call's step or later."""
    [calls] = _sides(recording)
    return any(c.row.pass_ != "forward" and c.prints.step >= call.prints.step for c in calls)


def _before_capture(calls: list[LoggedCall]) -> list[LoggedCall]:
    """A capture runs nothing, so what follows it is out of step with a run that has none."""
    captures = (i for i, c in enumerate(calls) if c.row.captured_calls and not c.prints.results)
    return calls[: next(captures, None)]


def _numbered(calls: list[LoggedCall], group_of: GroupOf) -> dict[Hashable, LoggedCall]:
    seen: Counter[Hashable] = Counter()
    numbered: dict[Hashable, LoggedCall] = {}
    for call in calls:
        group = group_of(call)
        seen[group] += 1
        numbered[group, seen[group]] = call
    return numbered


def _in_turn(sides: list[list[LoggedCall]], group_of: GroupOf) -> list[Pair]:
    """A group's nth call on one side, with its nth on the other."""
    ours, theirs = (_numbered(calls, group_of) for calls in sides)
    return [(call, theirs[key]) for key, call in ours.items() if key in theirs]


def _unpaired(sides: list[list[LoggedCall]], pairs: list[Pair]) -> list[list[LoggedCall]]:
    taken = [{pair[side].prints.order for pair in pairs} for side in range(2)]
    return [[c for c in sides[side] if c.prints.order not in taken[side]] for side in range(2)]


def _between_backwards(sides: list[list[LoggedCall]]) -> list[Pair]:
    """Validation, a warm-up or a reentrant checkpoint in one run adds steps, but no backward.

    So a period lasts until a backward, and once either run has no more of them, for one step.
    Where a site has extra calls in a period, those that are most alike are paired first.
    """
    ends = [sorted({c.prints.step for c in calls if c.row.pass_ != "forward"}) for calls in sides]
    common = min(map(len, ends))
    groups: dict[int, Hashable] = {}
    for calls, steps in zip(sides, ends, strict=True):
        last = steps[common - 1] if common else 0
        for call in calls:
            later = max(call.prints.step - last, 0)
            period = common + later if later else bisect_left(steps, call.prints.step)
            groups[id(call)] = call.site, period
    one, other = (Counter(groups[id(call)] for call in calls) for calls in sides)
    uneven = {group for group in one if one[group] != other[group]}

    def grouped_by(likeness: GroupOf) -> GroupOf:
        return lambda c: (group := groups[id(c)], group in uneven and likeness(c))

    pairs: list[Pair] = []
    for likeness in (lambda c: c.content, lambda c: c.row.problem.input, lambda _: None):
        pairs += _in_turn(_unpaired(sides, pairs), grouped_by(likeness))
    return sorted(pairs, key=lambda pair: pair[0].prints.order)


def _is_comparable(a: LoggedCall, b: LoggedCall) -> bool:
    """Equal operands can ask for results of two sizes, as by `output_padding`."""
    one, other = ((call.row.problem.input, call.row.problem.output) for call in (a, b))
    return bool(a.prints.results and b.prints.results) and (one == other or a.content != b.content)


def is_reordered(pair: Pair, pairs: list[Pair], first: Recording, second: Recording) -> bool:
    """Each run also makes the other's call, at some other place where they do not agree."""
    agreeing = [(a, b) for a, b in pairs if a.content == b.content]
    ours, theirs = _unpaired(_sides(first, second), agreeing)
    return all(
        call.content in (other.content for other in others)
        for call, others in zip(pair, (theirs, ours), strict=True)
    )


def _without_doubtful(pairs: list[Pair], sides: list[list[LoggedCall]]) -> list[Pair]:
    """For calls that a compiler may have reordered or dropped, or taken the bias out of."""

    def convolved(call: LoggedCall) -> Hashable:
        return call.site, *(value for name, value in call.operands.items() if name != "bias")

    matched = [pair for pair in pairs if convolved(pair[0]) == convolved(pair[1])]
    left = [set(map(convolved, calls)) for calls in _unpaired(sides, matched)]
    return [
        (a, b)
        for a, b in pairs
        if (
            a.operands.keys() == b.operands.keys()
            if convolved(a) == convolved(b)
            else convolved(a) not in left[1] and convolved(b) not in left[0]
        )
    ]


def paired_calls(first: Recording, second: Recording) -> list[Pair]:
    """Those with fingerprints on both sides, in the first one's order.

    Compiled code may count other steps than eager code, so between the two a site's calls are
    counted from the start.
    """
    sides = _sides(first, second)
    one, other = (any(row.captured_calls for row in rows) for rows in (first, second))
    if one != other:
        sides = list(map(_before_capture, sides))
    alike = compiled_alike(first, second)
    pairs = _between_backwards(sides) if alike else _in_turn(sides, lambda call: call.site)
    pairs = [pair for pair in pairs if _is_comparable(*pair)]
    return pairs if alike else _without_doubtful(pairs, sides)
