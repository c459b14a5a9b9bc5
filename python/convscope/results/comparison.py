"""Several ways of choosing an algorithm, side by side on one timer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from convscope.results.candidates import Candidate
from convscope.results.recording_table import SHAPE_KEY
from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.flat import PROBLEM_COLUMNS, Columns, columns_of
from convscope.values.ids import AlgorithmId
from convscope.values.page import PICK, Cell, Page, bars, point
from convscope.values.problem import SHORT, Problem, describe_setting, describe_shape
from convscope.values.table import SavedResult, Table
from convscope.values.units import show_duration, show_ratio, show_us
from convscope.values.words import Note, Status

CHOOSERS = {
    "recorded": "as recorded",
    "heuristic": "benchmark=False",
    "benchmark": "benchmark=True",
    "benchmark_all": "benchmark=True, limit 0",
    "legacy_get": "cuDNN legacy get",
    "legacy_find": "cuDNN legacy find",
    "best_cudnn": "fastest in cuDNN",
    "best_route": "fastest other route",
    "fastest": "fastest of all",
}
PYTORCH_MODES = ("heuristic", "benchmark", "benchmark_all")
PAGE_TIMES = {
    "benchmark": "benchmark=True us",
    "best_cudnn": "best cuDNN us",
    "best_route": "best route us",
}


@dataclass
class Choice:
    """What one chooser picked. PyTorch's picks are observed; every time is measured.

    algorithm: its id, or None if there was none.
    time_us, spread_us: median device time, and its interquartile range.
    call_us: PyTorch's whole call, back to back, host time included.
    tuning_seconds: what PyTorch's autotuner took.
    tied: too close to call against the fastest.
    detail: why something is missing or wrong.
    """

    algorithm: AlgorithmId | None = None
    time_us: float | None = None
    spread_us: float | None = None
    call_us: float | None = None
    tuning_seconds: float | None = None
    tied: bool = False
    detail: str | None = None

    def __post_init__(self) -> None:
        if self.algorithm is not None:
            self.algorithm = AlgorithmId(self.algorithm)


@dataclass
class Compared:
    """One `problem` of a comparison, with its `calls` and `layers` in the recording.

    choices: by chooser: recorded, heuristic, benchmark, benchmark_all, legacy_get, legacy_find,
        best_cudnn, best_route and fastest.
    benchmark_picks: how often the autotuner picked each algorithm, over repeated fresh runs.
    notes: remarks on this problem.
    candidates: everything that was tried, fastest first.
    """

    problem: Problem
    calls: int = 1
    layers: list[str] = field(default_factory=list)
    choices: dict[str, Choice] = field(default_factory=dict)
    benchmark_picks: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)

    def time_us(self, chooser: str) -> float | None:
        return self.choices.get(chooser, Choice()).time_us

    def label(self) -> str:
        more = f" +{len(self.layers) - 1}" if len(self.layers) > 1 else ""
        return self.layers[0] + more if self.layers else self.problem.name


@dataclass(frozen=True)
class Unfinished:
    """The problems `remaining`, and the `repeat`, `cold` and `max_workspace` to go on with."""

    remaining: int
    repeat: int = 1
    cold: bool = False
    max_workspace: int | None = None


@dataclass(repr=False)
class Comparison(SavedResult):
    """The `results` for each problem in the order given, with their `environment` and `notes`.

    unfinished: None, unless Ctrl-C or a budget stopped it early.
    """

    _KIND = "comparison"
    environment: Environment
    notes: list[str] = field(default_factory=list)
    results: list[Compared] = field(default_factory=list)
    unfinished: Unfinished | None = None

    @classmethod
    def load(cls, path: files.PathLike) -> Comparison:
        return schema.from_document(Comparison, "comparison", files.read_json(path), path)

    def __iter__(self) -> Iterator[Compared]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)

    def totals(self) -> dict[str, dict[str, float]]:
        """For each chooser: its time and the fastest's, times calls, over the problems it has."""
        totals = {}
        for chooser in CHOOSERS:
            timed = [r for r in self if r.time_us(chooser) and r.time_us("fastest")]
            if timed:
                totals[chooser] = {
                    "problems": len(timed),
                    "time_us": sum(r.calls * (r.time_us(chooser) or 0) for r in timed),
                    "fastest_us": sum(r.calls * (r.time_us("fastest") or 0) for r in timed),
                }
        return totals

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"totals": self.totals()}

    def _flat_rows(self) -> list[dict[str, Any]]:
        return [
            {"layers": r.layers, **r.problem.to_dict(), "calls": r.calls, "chooser": chooser}
            | schema.to_data(choice)
            for r in self
            for chooser, choice in r.choices.items()
        ]

    def _columns(self) -> Columns:
        shared = {"layers": str, **PROBLEM_COLUMNS, "calls": int, "chooser": str}
        return shared | columns_of(Choice)

    def _tables(self) -> list[Table]:
        basis = f"PyTorch's picks observed and all times measured on {self.environment}."
        if self.unfinished:
            basis += f" It is unfinished: {self.unfinished.remaining} problems were not reached."
        if len(self) == 1:
            table = detail_table(self.results[0])
            table.notes = [*table.notes, basis, *self.notes]
            return [table]
        return [self._overview(basis), self._totals()]

    def _overview(self, title: str) -> Table:
        shown = ("heuristic", "benchmark", "best_cudnn", "best_route")
        rows = [
            [
                f"{r.label()} {describe_shape(r.problem)}".strip(),
                SHORT[r.problem.pass_],
                *(show_us(r.time_us(chooser)) for chooser in shown),
                r.choices.get("fastest", Choice()).algorithm or "-",
            ]
            for r in self
        ]
        notes = ["Times are in us, with benchmark off and on, and the best in and outside cuDNN."]
        for r in self:
            notes += [
                f"{r.label() or r.problem}: {note}"
                for note in _remarks(r, ("recorded", *PYTORCH_MODES))
            ]
        columns = ["problem", "pass", "off", "on", "cuDNN", "route", "fastest"]
        weights = [r.calls * (r.time_us("recorded") or r.time_us("heuristic") or 0) for r in self]
        return Table(title, columns, rows, notes, weights=weights, weighed_by="time")

    def _totals(self) -> Table:
        rows = [
            [
                CHOOSERS[chooser],
                f"{total['problems']:.0f}",
                show_duration(total["time_us"]),
                show_ratio(total["time_us"], total["fastest_us"]),
            ]
            for chooser, total in self.totals().items()
        ]
        columns = ["chooser", "problems", "time", "vs fastest"]
        return Table("Totals, weighted by calls", columns, rows, self.notes)

    def _page(self) -> Page:
        times: dict[str, float] = defaultdict(float)
        for r in self:
            times[r.label() or describe_shape(r.problem)] += r.calls * (_pick(r).time_us or 0)
        totals = [
            f"{CHOOSERS[chooser]}: {show_duration(total['time_us'])} for {total['problems']:,.0f} "
            f"problems, {show_ratio(total['time_us'], total['fastest_us'])} the fastest."
            for chooser, total in self.totals().items()
        ]
        return Page(
            "Comparison",
            f"Picks observed and times measured on {self.environment}. "
            "PyTorch's pick is the recorded one, or else that of benchmark=False.",
            list(map(_page_cells, self)),
            [SHAPE_KEY, *totals, *self.notes],
            list(map(_page_detail, self)),
            "Where the time goes (PyTorch's picks, weighted by calls)",
            bars(times, show_duration),
        )


def _pick(result: Compared) -> Choice:
    return result.choices.get("recorded") or result.choices.get("heuristic", Choice())


def _page_cells(result: Compared) -> dict[str, Cell]:
    own, fastest = _pick(result).time_us, result.time_us("fastest")
    times = {"its us": own} | {name: result.time_us(of) for of, name in PAGE_TIMES.items()}
    return {
        "layer": result.label() or "-",
        "pass": result.problem.pass_,
        "shape": describe_shape(result.problem),
        "setting": describe_setting(result.problem),
        PICK: _pick(result).algorithm or "-",
        **{name: [show_us(time), time] for name, time in times.items()},
        "vs fastest": [show_ratio(own, fastest), own and fastest and own / fastest],
        "calls": [f"{result.calls:,}", result.calls],
    }


def _page_detail(result: Compared) -> dict[str, Any]:
    pick, fastest = _pick(result).algorithm, result.choices.get("fastest", Choice()).algorithm
    points = []
    for c in result.candidates:
        marks = {PICK: c.id == pick, "fastest": c.id == fastest, c.status: c.status != Status.OK}
        points.append(point(c.id, c.time_us, c.workspace, marks))
    lines = [
        f"{CHOOSERS.get(chooser, chooser)}: {choice.algorithm or '-'}, {show_us(choice.time_us)} us"
        + (f" ({choice.detail})" if choice.detail else "")
        for chooser, choice in result.choices.items()
    ]
    if len(result.layers) > 1:
        lines.append(f"Layers: {', '.join(result.layers)}")
    title = f"{result.label()} {result.problem}".strip()
    return {"title": title, "lines": lines + result.notes, "points": points}


def _remarks(result: Compared, choosers: tuple[str, ...]) -> list[str]:
    remarks = [
        f"{CHOOSERS.get(chooser, chooser)}: {choice.detail}"
        for chooser, choice in result.choices.items()
        if choice.detail and chooser in choosers
    ]
    if (runs := sum(result.benchmark_picks.values())) > 1:
        picks = ", ".join(f"{pick} {n} times" for pick, n in result.benchmark_picks.items())
        remarks.append(f"In {runs} fresh runs, benchmark=True picked {picks}.")
    bad = [c for c in result.candidates if c.status in (Status.WRONG, Status.CRASHED, Status.HUNG)]
    if lossy := [c.id for c in result.candidates if Note.LOSES in c.notes]:
        remarks.append(f"These turn some NaN or Inf into finite numbers: {', '.join(lossy)}.")
    return remarks + [f"{c.id} {c.status}: {c.detail}" for c in bad] + result.notes


def detail_table(result: Compared) -> Table:
    rows = [
        [
            CHOOSERS.get(chooser, chooser),
            choice.algorithm or "-",
            show_us(choice.time_us),
            "tie" if choice.tied else show_ratio(choice.time_us, result.time_us("fastest")),
            show_us(choice.call_us),
            show_duration(1e6 * choice.tuning_seconds) if choice.tuning_seconds else "-",
        ]
        for chooser, choice in result.choices.items()
    ]
    columns = ["chooser", "algorithm", "GPU us", "vs best", "call us", "tuning"]
    title = f"{result.label()} {result.problem}".strip()
    return Table(title, columns, rows, _remarks(result, tuple(CHOOSERS)))
