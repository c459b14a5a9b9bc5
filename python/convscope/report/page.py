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
from convscope.report.roofline import FLOOR_KEY, Roofline, floor_of, roofline_of
from convscope.report.saved import Saved
from convscope.results.comparison import CHOOSERS, Choice, Compared, Comparison
from convscope.results.recording import Recording
from convscope.results.recording_table import SHAPE_KEY, TIME_KEY
from convscope.results.sweep import Sweep
from convscope.rows.commands import reproducing_command
from convscope.rows.kernels import short_name, time_by_kind
from convscope.rows.row import (
    Convolution,
    Unshaped,
    check_label,
    described_algorithm,
    layer_label,
    shape_label,
)
from convscope.values.environment import Environment
from convscope.values.problem import describe_setting, describe_shape, flops
from convscope.values.units import show_bytes, show_duration, show_ratio, show_share, show_us
from convscope.values.words import KernelKind, Status

ASSETS = Path(__file__).parent
LARGEST_SHARES = 12
MOST_LAYER_BARS = 300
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
    # label, bar length or None, text; and for a split bar, the kind, fraction and text of each part
    shares: list[list[Any]] = field(default_factory=list)
    roofline: Roofline | None = None
    curves: list[dict[str, Any]] = field(default_factory=list)
    axis: str = ""


def _shares(
    amounts: dict[str, float], show: Callable[[float], str], most: int = LARGEST_SHARES
) -> list[list[Any]]:
    """The rest, taken together, get no bar: theirs would dwarf all the others."""
    ranked = sorted(amounts.items(), key=lambda item: -item[1])
    shares: list[list[Any]] = [
        [label, amount / (ranked[0][1] or 1), show(amount)] for label, amount in ranked[:most]
    ]
    if rest := ranked[most:]:
        shares.append([f"{len(rest):,} others", None, show(sum(amount for _, amount in rest))])
    return shares


def _point(
    algorithm: str, time_us: float | None, workspace: int | None, marks: dict[str, bool]
) -> list[Any]:
    """A list, as a page may hold hundreds of thousands and keys would double its size."""
    time_us = float(f"{time_us:.5g}") if time_us and time_us > 0 else None
    return [algorithm, time_us, workspace, *(mark for mark, holds in marks.items() if holds)]


def _kernel_cells(row: Convolution | Unshaped) -> list[list[str]]:
    return [
        [short_name(k.name), k.kind, f"{k.launches:g}", show_us(k.time_us)] for k in row.kernels
    ]


def _row_detail(row: Convolution | Unshaped) -> dict[str, Any]:
    if isinstance(row, Unshaped):
        title, lines = f"{layer_label(row)}: {row.pass_}", [f"Ran {row.description}."]
        return {"title": title, "lines": lines, "points": [], "kernels": _kernel_cells(row)}
    points = [
        _point(
            t.algorithm,
            t.pytorch_us,
            t.workspace,
            {PICK: t.algorithm == row.algorithm, "failed": t.failed},
        )
        for t in row.trials
    ]
    lines = [f"Ran {described_algorithm(row)}."]
    if row.notes:
        lines.append(f"Notes: {', '.join(note.replace('_', ' ') for note in row.notes)}.")
    if row.reason:
        lines.append(f"{row.reason[0].upper()}{row.reason[1:].removesuffix('.')}.")
    if row.check and row.check.detail:
        lines.append(f"In step {row.check.step}, {row.check.detail}.")
    lines.append(
        "The candidates are the autotuner's trials, with PyTorch's own time for each."
        if points
        else "No candidates were timed in this run. `convscope compare` times them."
    )
    named = row.layer is not None or row.compiled
    return {
        "title": f"{layer_label(row)}: {row.problem}" if named else str(row.problem),
        "lines": lines,
        "command": reproducing_command(row),
        "points": points,
        "kernels": _kernel_cells(row),
    }


def _row_cells(row: Convolution | Unshaped) -> dict[str, Cell]:
    shaped = row if isinstance(row, Convolution) else None
    workspace = shaped.workspace if shaped else None
    return {
        "layer": layer_label(row),
        "pass": row.pass_,
        "shape": shape_label(row),
        "setting": describe_setting(shaped.problem) if shaped else "-",
        "algorithm": described_algorithm(row),
        "chosen": shaped.chosen if shaped and shaped.chosen else "-",
        "workspace": [show_bytes(workspace), workspace],
        "calls": [f"{row.calls:,}", row.calls],
    }


def _time_cells(
    row: Convolution | Unshaped, total_us: float, environment: Environment
) -> dict[str, Cell]:
    least = floor_of(row, environment)
    ratio = row.device_us / least.time_us if least and least.time_us and row.device_us else None
    return {
        "us": [show_us(row.device_us), row.device_us],
        "share": [show_share(row.total_us, total_us or 1), row.total_us],
        "vs floor": [show_ratio(ratio, 1), ratio],
        "bound": least.bound if least else "-",
    }


def _layer_bars(recording: Recording) -> list[list[Any]]:
    """Without a name, a shape stands for its layers."""
    several_models = len({row.model for row in recording if row.layer is not None}) > 1
    layers: dict[str, dict[KernelKind, float]] = {}
    for row in recording.all_rows():
        label = shape_label(row) if row.layer is None else layer_label(row, several_models)
        for kind, time_us in time_by_kind(row.kernels).items():
            kinds = layers.setdefault(row.description if label == "-" else label, {})
            kinds[kind] = kinds.get(kind, 0) + row.calls * time_us
    totals = {label: sum(kinds.values()) for label, kinds in layers.items()}
    whole = sum(totals.values()) or 1
    bars = _shares(totals, lambda time_us: show_share(time_us, whole), MOST_LAYER_BARS)
    for bar in bars[:MOST_LAYER_BARS]:
        total = totals[bar[0]] or 1
        parts = layers[bar[0]].items()
        bar.append([[kind, us / total, show_share(us, total)] for kind, us in parts])
    return bars


def _recording_page(recording: Recording) -> Page:
    rows, environment = recording.all_rows(), recording.environment
    cells = list(map(_row_cells, rows))
    if any(row.check for row in recording):
        cells = [c | {"check": check_label(row)} for c, row in zip(cells, rows, strict=True)]
    page = Page(
        "Recording",
        " ".join([recording.heading(), *recording.summary()]),
        [],
        [],
        [SHAPE_KEY, *recording.remarks(), *recording.notes],
        list(map(_row_detail, rows)),
    )
    if total_us := sum(row.total_us or 0 for row in rows):
        cells = [
            c | _time_cells(row, total_us, environment) for c, row in zip(cells, rows, strict=True)
        ]
        page.notes[1:1] = [TIME_KEY, FLOOR_KEY]
        page.shares_title = "Where the convolutions' time goes (measured)"
        page.shares, page.roofline = _layer_bars(recording), roofline_of(rows, environment)
    else:
        work: Counter[str] = Counter()
        for row in recording:
            work[layer_label(row)] += row.calls * flops(row.problem)
        page.shares_title = "Where the work goes (computed FLOPs; this recording has no times)"
        page.shares = _shares(dict(work), lambda amount: show_share(amount, work.total() or 1))
    # Times need the room of the columns that a trace leaves empty.
    page.columns = [
        name
        for name in (cells[0] if cells else ())
        if not total_us or any(row[name] not in ("-", ["-", None]) for row in cells)
    ]
    page.rows = [[row[name] for name in page.columns] for row in cells]
    return page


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
            {PICK: c.id == pick, "fastest": c.id == fastest, c.status: c.status != Status.OK},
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
    drawn = ("columns", "rows", "shares", "roofline", "curves", "axis")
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
