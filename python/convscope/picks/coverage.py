"""How the calls that had no pick differed from the picks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from convscope.picks.file import Pick
from convscope.values.problem import Problem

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
