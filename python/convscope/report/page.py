"""One self-contained HTML page from a recording, a comparison or a sweep.

The data goes into the page as JSON, and page.js draws it with text nodes only.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from convscope.errors import InputError
from convscope.report.saved import Saved
from convscope.values.commands import reproducing_command
from convscope.values.comparison import CHOOSERS, Choice, Compared, Comparison
from convscope.values.problem import describe_setting, describe_shape, flops
from convscope.values.recording import (
    SHAPE_KEY,
    Convolution,
    Recording,
    algorithm_label,
    by_layer,
    layer_label,
)
from convscope.values.sweep import Sweep
from convscope.values.units import show_bytes, show_duration, show_ratio, show_us

ASSETS = Path(__file__).parent
LARGEST_SHARES = 12
PICK = "PyTorch's pick"

Cell = str | list[Any]  # text, or [text, the number that it sorts by]


@dataclass
class Page:
    title: str
    basis: str
    columns: list[str]
    rows: list[list[Cell]]
    notes: list[str]
    details: list[dict[str, Any]] = field(default_factory=list)  # one for each row
    shares_title: str = ""
    shares: list[list[Any]] = field(default_factory=list)  # label, bar length or None, text
    curves: list[dict[str, Any]] = field(default_factory=list)
    axis: str = ""


def _shares(amounts: dict[str, float], show: Callable[[float], str]) -> list[list[Any]]:
    """The rest, taken together, get no bar: theirs would dwarf all the others."""
    ranked = sorted(amounts.items(), key=lambda item: -item[1])
    shares: list[list[Any]] = [
        [label, amount / (ranked[0][1] or 1), show(amount)]
        for label, amount in ranked[:LARGEST_SHARES]
    ]
    if rest := ranked[LARGEST_SHARES:]:
        shares.append([f"{len(rest):,} others", None, show(sum(amount for _, amount in rest))])
    return shares


def _point(
    algorithm: str, time_us: float | None, workspace: int | None, marks: dict[str, bool]
) -> list[Any]:
    """A list, as a page may hold hundreds of thousands and keys would double its size."""
    time_us = float(f"{time_us:.5g}") if time_us and time_us > 0 else None
    return [algorithm, time_us, workspace, *(mark for mark, holds in marks.items() if holds)]


def _trial_detail(row: Convolution) -> dict[str, Any]:
    points = [
        _point(
            t.algorithm,
            t.pytorch_us,
            t.workspace,
            {PICK: t.algorithm == row.algorithm, "failed": t.failed},
        )
        for t in row.trials
    ]
    caption = (
        "The candidates are the autotuner's trials, with PyTorch's own time for each."
        if points
        else "No candidates were timed in this run. `convscope compare` times them."
    )
    notes = ", ".join(note.replace("_", " ") for note in row.notes)
    lines = [
        f"Ran {algorithm_label(row)}" + (f" ({notes})." if notes else "."),
        row.reason,
        caption,
    ]
    title = f"{layer_label(row)}: {row.problem}"
    return {
        "title": title,
        "lines": list(filter(None, lines)),
        "command": reproducing_command(row),
        "points": points,
    }


def _recording_page(recording: Recording) -> Page:
    rows = by_layer(recording.convolutions)
    work: Counter[str] = Counter()
    for row in rows:
        work[layer_label(row)] += row.calls * flops(row.problem)
    where = "Predicted, not observed, for" if recording.basis == "predicted" else "Observed on"
    return Page(
        "Recording",
        f"{where} {recording.environment}.",
        ["layer", "pass", "shape", "setting", "algorithm", "chosen", "workspace", "calls"],
        [
            [
                layer_label(row),
                row.problem.pass_,
                describe_shape(row.problem),
                describe_setting(row.problem),
                algorithm_label(row),
                row.chosen or "-",
                [show_bytes(row.workspace), row.workspace],
                [f"{row.calls:,}", row.calls],
            ]
            for row in rows
        ],
        [SHAPE_KEY, *recording.remarks(), *recording.notes],
        list(map(_trial_detail, rows)),
        "Where the work goes (computed FLOPs; a recording has no times, a comparison does)",
        _shares(dict(work), lambda amount: f"{amount / (work.total() or 1):.1%}"),
    )


def _pytorch_choice(result: Compared) -> Choice:
    return result.choices.get("recorded") or result.choices.get("heuristic", Choice())


def _candidate_detail(result: Compared) -> dict[str, Any]:
    pick = _pytorch_choice(result).algorithm
    fastest = result.choices.get("fastest", Choice()).algorithm
    points = [
        _point(
            c.id,
            c.time_us,
            c.workspace,
            {PICK: c.id == pick, "fastest": c.id == fastest, c.status: c.status != "ok"},
        )
        for c in result.candidates
    ]
    lines = [
        f"{CHOOSERS.get(chooser, chooser)}: {choice.algorithm or '-'}, {show_us(choice.time_us)} us"
        + (f" ({choice.detail})" if choice.detail else "")
        for chooser, choice in result.choices.items()
    ]
    title = f"{result.label()} {result.problem}".strip()
    if len(result.layers) > 1:
        lines.append(f"Layers: {', '.join(result.layers)}")
    return {"title": title, "lines": lines + result.notes, "points": points}


def _comparison_page(comparison: Comparison) -> Page:
    rows: list[list[Cell]] = []
    times: dict[str, float] = {}
    for result in comparison:
        pick, fastest = _pytorch_choice(result), result.time_us("fastest")
        label = result.label() or describe_shape(result.problem)
        times[label] = times.get(label, 0) + result.calls * (pick.time_us or 0)
        timed = [pick.time_us, *map(result.time_us, ("benchmark", "best_cudnn", "best_route"))]
        rows.append(
            [
                result.label() or "-",
                result.problem.pass_,
                describe_shape(result.problem),
                describe_setting(result.problem),
                pick.algorithm or "-",
                *([show_us(time), time] for time in timed),
                [
                    show_ratio(pick.time_us, fastest),
                    pick.time_us and fastest and pick.time_us / fastest,
                ],
                [f"{result.calls:,}", result.calls],
            ]
        )
    totals = [
        f"{CHOOSERS[chooser]}: {show_duration(total['time_us'])} for {total['problems']:,.0f} "
        f"problems, {show_ratio(total['time_us'], total['fastest_us'])} the fastest."
        for chooser, total in comparison.totals().items()
    ]
    return Page(
        "Comparison",
        f"Picks observed and times measured on {comparison.environment}. "
        "PyTorch's pick is the recorded one, or else that of benchmark=False.",
        [
            "layer",
            "pass",
            "shape",
            "setting",
            "PyTorch's pick",
            "its us",
            "benchmark=True us",
            "best cuDNN us",
            "best route us",
            "vs fastest",
            "calls",
        ],
        rows,
        [SHAPE_KEY, *totals, *comparison.notes],
        list(map(_candidate_detail, comparison)),
        "Where the time goes (PyTorch's picks, weighted by calls)",
        _shares(times, show_duration),
    )


def _sweep_page(sweep: Sweep) -> Page:
    def sortable(text: str) -> Cell:
        return [text, int(text)] if text.isdecimal() and len(text) < 16 else text

    axis = sweep.fields[-1] if sweep.fields else ""
    curves: dict[str, list[dict[str, Any]]] = {}
    for point in sweep.points:
        name = ", ".join(f"{field}={point.values.get(field)}" for field in sweep.fields[:-1])
        if point.time_us and point.time_us > 0:
            curves.setdefault(name, []).append(
                {
                    "x": point.values.get(axis, ""),
                    "us": point.time_us,
                    "id": point.algorithm,
                    "switch": point.switch,
                    "jump": point.jump,
                }
            )
    rows: list[list[Cell]] = [
        [
            *(sortable(point.values.get(name, "")) for name in sweep.fields),
            point.algorithm or "-",
            [show_us(point.time_us), point.time_us],
            " ".join(filter(None, [point.marks(), point.detail])),
        ]
        for point in sweep.points
    ]
    return Page(
        "Sweep",
        sweep.title(),
        [*sweep.fields, "pick", "us", "change"],
        rows,
        [
            "A diamond marks a switch of pick, and a ring a jump in time that the work does not "
            "explain."
        ],
        curves=[{"name": name, "points": points} for name, points in curves.items()],
        axis=axis,
    )


def _page_data(page: Page) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Ids are long and recur in many rows, so points name theirs by its place in one list."""
    places: dict[str, int] = {}
    details = [
        detail
        | {"points": [[places.setdefault(p[0], len(places)), *p[1:]] for p in detail["points"]]}
        for detail in page.details
    ]
    drawn = ("columns", "rows", "shares", "curves", "axis")
    return {name: getattr(page, name) for name in drawn} | {"ids": list(places)}, details


def render(result: Saved) -> str:
    if isinstance(result, Recording):
        page = _recording_page(result)
    elif isinstance(result, Comparison):
        page = _comparison_page(result)
    elif isinstance(result, Sweep):
        page = _sweep_page(result)
    else:
        raise InputError("A page needs a recording, a comparison or a sweep. Picks print as text.")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    data, details = _page_data(page)
    return templates.get_template("page.html").render(page=page, data=data, details=details)
