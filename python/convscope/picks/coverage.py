"""How many of a job's calls had a pick, and how the rest differed from the picks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from convscope.picks.file import Pick
from convscope.values.problem import Problem
from convscope.values.units import plural

LOW_SHARE = 0.5  # as in csrc/force/coverage.h
MOST_CAUSES = 4
# Comparing takes time, and the commonest problems tell the story.
MOST_PROBLEMS_COMPARED, MOST_PICKS_COMPARED = 1000, 200

SETTINGS: dict[str, Callable[[Problem], object]] = {
    "pass": lambda p: p.pass_,
    "layout": lambda p: p.layout,
    "bias": lambda p: "one" if p.bias else "none",
    "batch": lambda p: p.input[0],
    "size": lambda p: "x".join(map(str, p.input[2:])),
    "dtype": lambda p: p.dtype,
    "TF32": lambda p: "on" if p.allow_tf32 or p.dtype != "float32" else "off",
    "determinism": lambda p: "on" if p.deterministic else "off",
    "alignment": lambda p: p.alignment,
    "padding": lambda p: (*p.padding, *(p.output_padding if p.transposed else ())),
    "stride": lambda p: p.stride,
    "dilation": lambda p: p.dilation,
    "groups": lambda p: p.groups,
}
Settings = dict[str, object]


def _settings(problem: Problem) -> Settings:
    return {name: read(problem) for name, read in SETTINGS.items()}


def _unlike(here: Settings, there: Settings) -> list[str]:
    names = [name for name in SETTINGS if here[name] != there[name]]
    # A pick with no bias serves a call that has one, and what one pass lacks says nothing.
    if there["bias"] == "none" or "pass" in names:
        names = [name for name in names if name != "bias"]
    return [name for name in names if name != "TF32" or "dtype" not in names]


def differences(unseen: Mapping[Problem, int], picks: Iterable[Pick]) -> list[tuple[str, int]]:
    """What sets these problems apart from their likest picks, and in how many calls."""
    by_filter: dict[object, list[tuple[Settings, Pick]]] = defaultdict(list)
    for pick in picks:
        by_filter[pick.problem.weight, pick.problem.transposed].append(
            (_settings(pick.problem), pick)
        )
    calls: Counter[str] = Counter()
    examples: dict[str, str] = {}
    for problem, count in Counter(unseen).most_common(MOST_PROBLEMS_COMPARED):
        here, alike = _settings(problem), by_filter[problem.weight, problem.transposed]
        same_pass = [entry for entry in alike if entry[1].problem.pass_ == problem.pass_]
        if not alike:
            found = {"filter": f"no pick has {'x'.join(map(str, problem.weight))}"}
        else:
            compared = (same_pass or alike)[:MOST_PICKS_COMPARED]
            names, there, pick = min(
                ((_unlike(here, there), there, pick) for there, pick in compared),
                key=lambda entry: len(entry[0]),
            )
            found = {name: f"{here[name]} here, {there[name]} in the picks" for name in names}
            if not found and pick.layer is not None:
                found = {"layer": f"the pick is for {pick.layer!r} alone"}
        for name, example in found.items():
            calls[name] += count
            examples.setdefault(name, example)
    return [(f"{name} ({examples[name]})", count) for name, count in calls.most_common()]


@dataclass(frozen=True)
class Coverage:
    """Counts of passes. `str` gives the share, and the commonest `causes` of a miss.

    calls: those that the picks were asked about.
    picked, borrowed: those that ran their own pick, or a nearby size's.
    unlent: those at a size that tuning was given, and left to the heuristic.
    causes: what differed, each with its calls. A call may have several.
    """

    calls: int
    picked: int = 0
    borrowed: int = 0
    unlent: int = 0
    causes: list[tuple[str, int]] = field(default_factory=list)

    @property
    def share(self) -> float | None:
        """None if no convolution ran."""
        return (self.picked + self.borrowed) / self.calls if self.calls else None

    @property
    def is_low(self) -> bool:
        return self.picked + self.borrowed + self.unlent < LOW_SHARE * self.calls

    def __str__(self) -> str:
        if not self.calls:
            return "No convolution was left to the picks."
        served = self.picked + self.borrowed
        percent = max(100 * served // self.calls, served > 0)  # 0 and 100 mean none and all
        text = f"{served:,} of {plural(self.calls, 'call')} had a pick ({percent:d}%)"
        text += f", {self.borrowed:,} of them from a nearby size." if self.borrowed else "."
        if self.unlent:
            text += f" Tuning left the sizes of {self.unlent:,} to the heuristic."
        if causes := sorted(self.causes, key=lambda cause: -cause[1])[:MOST_CAUSES]:
            listed = "; ".join(f"{cause} in {plural(calls, 'call')}" for cause, calls in causes)
            text += f" What differed: {listed}."
        return text
