"""A recording's rows as a page."""

from __future__ import annotations

from collections import Counter
from typing import Any

from convscope.results.recording_table import SHAPE_KEY, TIME_KEY, of_several_models
from convscope.results.roofline import FLOOR_KEY, roofline_of
from convscope.results.step_costs import Recorded, step_shares
from convscope.rows.commands import reproducing_command
from convscope.rows.kernel_names import short_name
from convscope.rows.kernels import time_by_kind
from convscope.rows.row import (
    Convolution,
    Unshaped,
    check_label,
    described_algorithm,
    layer_label,
    shape_label,
)
from convscope.values.environment import Environment
from convscope.values.floor import floor_in
from convscope.values.page import PICK, Cell, Page, bars, point
from convscope.values.problem import describe_setting, flops
from convscope.values.units import show_bytes, show_ratio, show_share, show_us
from convscope.values.words import KernelKind

MOST_LAYER_BARS = 300


def _row_detail(row: Convolution | Unshaped) -> dict[str, Any]:
    kernels = [
        [short_name(k.name), k.kind, f"{k.launches:g}", show_us(k.time_us)] for k in row.kernels
    ]
    if isinstance(row, Unshaped):
        title, lines = f"{layer_label(row)}: {row.pass_}", [f"Ran {row.description}."]
        return {"title": title, "lines": lines, "points": [], "kernels": kernels}
    points = []
    for trial in row.trials:
        marks = {PICK: trial.algorithm == row.algorithm, "failed": trial.failed}
        points.append(point(trial.algorithm, trial.pytorch_us, trial.workspace, marks))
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
        "kernels": kernels,
    }


def _cells(
    row: Convolution | Unshaped, total_us: float, step_share: float | None, where: Environment
) -> dict[str, Cell]:
    """The times come early, where no long shape or id can push them off the screen."""
    shaped = row if isinstance(row, Convolution) else None
    workspace = shaped.workspace if shaped else None
    least = floor_in(where, shaped.problem) if shaped and row.device_us else None
    ratio = row.device_us / least.time_us if least and least.time_us and row.device_us else None
    return {
        "layer": layer_label(row),
        "pass": row.pass_,
        "us": [show_us(row.device_us), row.device_us],
        "share": [show_share(row.total_us, total_us or 1), row.total_us],
        "of step": [show_share(step_share, 1), step_share],
        "vs floor": [show_ratio(ratio, 1), ratio],
        "bound": least.bound if least else "-",
        "shape": shape_label(row),
        "setting": describe_setting(shaped.problem) if shaped else "-",
        "algorithm": described_algorithm(row),
        "chosen": shaped.chosen if shaped and shaped.chosen else "-",
        "workspace": [show_bytes(workspace), workspace],
        "calls": [f"{row.calls:,}", row.calls],
        "check": check_label(row),
    }


def _layer_bars(rows: list[Convolution | Unshaped]) -> list[list[Any]]:
    """Without a name, a shape stands for its layers."""
    several_models = of_several_models(rows)
    layers: dict[str, dict[KernelKind, float]] = {}
    for row in rows:
        label = shape_label(row) if row.layer is None else layer_label(row, several_models)
        for kind, time_us in time_by_kind(row.kernels).items():
            kinds = layers.setdefault(row.description if label == "-" else label, {})
            kinds[kind] = kinds.get(kind, 0) + row.calls * time_us
    totals = {label: sum(kinds.values()) for label, kinds in layers.items()}
    whole = sum(totals.values()) or 1
    drawn = bars(totals, lambda time_us: show_share(time_us, whole), MOST_LAYER_BARS)
    for bar in drawn[:MOST_LAYER_BARS]:
        total = totals[bar[0]] or 1
        parts = layers[bar[0]].items()
        bar.append([[kind, us / total, show_share(us, total)] for kind, us in parts])
    return drawn


def recording_page(recording: Recorded, basis: str, notes: list[str]) -> Page:
    rows, where = recording.all_rows(), recording.environment
    total_us = sum(row.total_us or 0 for row in rows)
    shares = zip(rows, step_shares(recording, rows), strict=True)
    cells = [_cells(row, total_us, share, where) for row, share in shares]
    page = Page("Recording", basis, cells, [SHAPE_KEY, *notes], list(map(_row_detail, rows)))
    if total_us:
        page.sorted_by = "share"
        # The times take much of the width, and a column that never varies can go in a sentence.
        if len(settings := {str(row["setting"]) for row in cells}) == 1 and settings != {"-"}:
            page.basis += f" All are {settings.pop()}."
            page.rows = [row | {"setting": "-"} for row in cells]
        page.notes[1:1] = [TIME_KEY, FLOOR_KEY]
        page.shares_title = "Where the convolutions' time goes (measured)"
        page.shares, page.roofline = _layer_bars(rows), roofline_of(rows, where)
    else:
        work: Counter[str] = Counter()
        for row in rows:
            if isinstance(row, Convolution):
                work[layer_label(row)] += row.calls * flops(row.problem)
        page.shares_title = "Where the work goes (computed FLOPs; this recording has no times)"
        page.shares = bars(dict(work), lambda amount: show_share(amount, work.total() or 1))
    return page
