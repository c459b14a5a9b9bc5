"""Several ranks' recordings side by side: where they picked differently, and which is slowest."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from convscope.errors import InputError
from convscope.report.diff import NOISE_PERCENT, Site
from convscope.report.saved import load
from convscope.results.recording import Recording
from convscope.results.recording_table import mean_call_us
from convscope.rows.row import Convolution, Step, algorithm_label, pick_is_unknown
from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.layer_names import plain_name
from convscope.values.problem import SHORT, Problem, describe_shape, site_problem
from convscope.values.table import Result, Table
from convscope.values.units import plural, show_duration, show_us
from convscope.values.words import Basis


@dataclass(frozen=True)
class Rank:
    rank: str  # its number, or the file's name if that has none
    file: str
    environment: Environment
    steps: int
    calls: int
    step: Step | None


@dataclass(frozen=True)
class Group:
    """The ranks that ran a layer and problem in one way."""

    algorithms: tuple[str, ...]
    ranks: list[str]
    device_us: float | None  # of one call, over those that were timed


@dataclass(frozen=True)
class Difference:
    layer: str | None
    problem: Problem
    groups: list[Group]


def _spans(names: list[str]) -> str:
    """Such as 0-2, 5."""
    if not all(map(str.isdecimal, names)):
        return ", ".join(names)
    places = groupby(enumerate(names), key=lambda pair: int(pair[1]) - pair[0])
    runs = [[name for _, name in run] for _, run in places]
    return ", ".join(f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(run) for run in runs)


@dataclass(repr=False)
class RankReport(Result):
    ranks: list[Rank]
    slowest: str | None  # None where there are no times, or it is too close to call
    alike: int
    differences: list[Difference]
    notes: list[str]

    def _flat_rows(self) -> list[dict[str, Any]]:
        return [
            {"layer": data["layer"], **data["problem"], **group}
            for data in schema.to_data(self.differences)
            for group in data["groups"]
        ]

    def _tables(self) -> list[Table]:
        picks = [
            [
                f"{found.layer or ''} {describe_shape(found.problem)}".strip(),
                SHORT[found.problem.pass_],
                " + ".join(group.algorithms),
                _spans(group.ranks),
                show_us(group.device_us),
            ]
            for found in self.differences
            for group in found.groups
        ]
        title = (
            f"{len(self.ranks)} ranks picked differently for {len(self.differences)} of the "
            f"{len(self.differences) + self.alike} layers and passes that can be compared."
        )

        def times(step: Step | None) -> list[str]:
            parts = (step.wall_us, step.busy_us, step.convolution_us) if step else ()
            return list(map(show_duration, parts)) or ["-"] * 3

        ranks = [
            [r.rank, r.environment.gpu or "-", f"{r.steps:,}", f"{r.calls:,}", *times(r.step)]
            for r in self.ranks
        ]
        columns = ["rank", "GPU", "steps", "calls", "step", "GPU busy", "convolutions"]
        return [
            Table(title, ["layer", "pass", "algorithm", "ranks", "us"], picks, repeating=2),
            Table("", columns, ranks, self.notes),
        ]


def _names(paths: Sequence[Path]) -> list[str]:
    found = [re.search(r"\.rank(\d+(?:-\d+)?)(?:\.|$)", path.name) for path in paths]
    numbers = [match[1] for match in found if match]
    return numbers if len(set(numbers)) == len(paths) else list(map(str, paths))


def _observed(path: Path) -> Recording:
    recording = load(path)
    if not isinstance(recording, Recording):
        raise InputError(f"{path} is no recording. Several files must be the ranks' recordings.")
    if recording.basis != Basis.OBSERVED:
        raise InputError(f"{path} is a prediction, and so no rank's recording.")
    return recording


def _groups(rows_by_rank: dict[str, list[Convolution]]) -> list[Group]:
    members: dict[tuple[str, ...], list[str]] = {}
    for name, rows in rows_by_rank.items():
        members.setdefault(tuple(sorted(set(map(algorithm_label, rows)))), []).append(name)
    return [
        Group(algorithms, names, mean_call_us(row for name in names for row in rows_by_rank[name]))
        for algorithms, names in members.items()
    ]


def _slowest(ranks: list[Rank]) -> tuple[str | None, list[str]]:
    """By the convolutions' time: ranks wait for each other, which evens out the other two."""
    times = {r.rank: r.step.convolution_us for r in ranks if r.step and r.step.convolution_us}
    if len(times) < 2:
        have = f"Only rank {next(iter(times))} has" if times else "No rank has"
        return None, [f"{have} GPU times, so the slowest is not known. `run --time` takes them."]
    untimed = [r.rank for r in ranks if r.rank not in times]
    notes = [f"These ranks have no times, and may be slower: {_spans(untimed)}."] * bool(untimed)
    *others, last = sorted(times, key=times.__getitem__)
    close = [name for name in times if times[last] / times[name] <= 1 + NOISE_PERCENT / 100]
    if len(close) == len(times):
        return None, [f"No rank's convolutions are slower by over {NOISE_PERCENT:g}%.", *notes]
    who = f"Ranks {_spans(close)} are" if close[1:] else f"Rank {last} is"
    verdict = (
        f"{who} slowest: convolutions took {show_duration(times[last])} a step, "
        f"{times[last] / times[others[0]]:.2f}x as long as on rank {others[0]}."
    )
    return None if close[1:] else last, [verdict, *notes]


def compare_ranks(paths: Sequence[Path]) -> RankReport:
    if len(set(paths)) < len(paths):
        raise InputError("A file is given twice.")
    named = sorted(zip(_names(paths), paths, strict=True), key=lambda p: (len(p[0]), p[0]))
    ranks = []
    sites: dict[Site, dict[str, list[Convolution]]] = {}
    unknown: set[Site] = set()
    for name, path in named:
        recording = _observed(path)
        calls = sum(row.calls for row in recording.all_rows())
        environment = recording.environment
        ranks.append(Rank(name, str(path), environment, recording.steps, calls, recording.step))
        for row in recording:
            # Each rank's shard of the weights may lie at another alignment.
            problem = site_problem(row.problem).replace(alignment=32)
            site = row.layer and plain_name(row.layer), problem
            if pick_is_unknown(row):
                unknown.add(site)
            else:
                sites.setdefault(site, {}).setdefault(name, []).append(row)
    shared = [Difference(*site, _groups(rows)) for site, rows in sites.items() if len(rows) > 1]
    differences = [found for found in shared if len(found.groups) > 1]
    slowest, notes = _slowest(ranks)
    if partial := sum(len(rows) < len(ranks) for s, rows in sites.items() if s not in unknown):
        notes.append(f"{plural(partial, 'problem')} ran on only some ranks, so their work differs.")
    if unknown:
        notes.append(f"The picks for {plural(len(unknown), 'problem')} were not all observed.")
    if len({(r.environment.gpu, r.environment.cudnn) for r in ranks if r.calls}) > 1:
        notes.append(
            "The ranks differ in GPU or cuDNN version, so equal engine numbers need not be the "
            "same algorithm."
        )
    return RankReport(ranks, slowest, len(shared) - len(differences), differences, notes)
