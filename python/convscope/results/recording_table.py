"""A recording as tables, with each layer's many sizes folded into one row."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from convscope.rows.row import (
    Convolution,
    Unshaped,
    check_label,
    described_algorithm,
    layer_label,
    shape_label,
)
from convscope.values.families import FEW_SIZES, describe_range, family_of
from convscope.values.problem import SHORT, describe_setting, flops
from convscope.values.table import Table, filled_columns
from convscope.values.units import commonest, show_bytes, show_duration, show_share, show_us
from convscope.values.words import Verdict

SHAPE_KEY = (
    "Shapes: input >output channels, k kernel, s stride, p pad, d dilation, g groups, +b bias."
)
FOLD_KEY = "A layer's many sizes are folded into one row, with their range. JSON and CSV have each."
TIME_KEY = "us is the measured GPU time of one call, and share the part of all convolution time."


class _Fold(NamedTuple):
    """One row of the table. `row` sums up those that it stands for."""

    row: Convolution | Unshaped
    shape: str
    algorithm: str
    chosen: str
    flops: float


def _alone(row: Convolution | Unshaped) -> _Fold:
    if isinstance(row, Unshaped):
        return _Fold(row, shape_label(row), described_algorithm(row), "-", 0)
    source = f" from {'x'.join(map(str, row.borrowed_from))}" if row.borrowed_from else ""
    chosen, work = f"{row.chosen or '-'}{source}", row.calls * flops(row.problem)
    return _Fold(row, shape_label(row), described_algorithm(row), chosen, work)


def mean_call_us(rows: Iterable[Convolution]) -> float | None:
    """Over the calls that were timed."""
    timed = [row for row in rows if row.device_us and row.calls]
    return sum(r.total_us or 0 for r in timed) / sum(r.calls for r in timed) if timed else None


def _together(rows: list[Convolution]) -> _Fold:
    algorithms: Counter[str] = Counter()
    for row in rows:
        algorithms[described_algorithm(row)] += row.calls
    calls, sizes = sum(row.calls for row in rows), {row.problem.input for row in rows}
    summed = replace(
        rows[0],
        calls=calls,
        device_us=mean_call_us(rows),
        workspace=max((row.workspace for row in rows if row.workspace is not None), default=None),
        check=next((row.check for row in rows if row.check), None),
    )
    return _Fold(
        summed,
        f"{describe_range(summed.problem, sizes)}, {len(sizes):,} sizes",
        commonest(algorithms),
        ", ".join(sorted({row.chosen for row in rows if row.chosen})) or "-",
        sum(row.calls * flops(row.problem) for row in rows),
    )


def _folded(rows: list[Convolution | Unshaped]) -> list[_Fold]:
    """A row whose check found something keeps a line of its own."""
    families: dict[object, list[Convolution]] = defaultdict(list)
    for row in rows:
        if isinstance(row, Convolution) and (not row.check or row.check.verdict == Verdict.OK):
            families[row.model, row.layer, row.device, family_of(row.problem)].append(row)
    many = [f for f in families.values() if len({row.problem.input for row in f}) > FEW_SIZES]
    leads, rest = {id(f[0]): f for f in many}, {id(row) for f in many for row in f[1:]}
    return [
        _together(leads[id(row)]) if id(row) in leads else _alone(row)
        for row in rows
        if id(row) not in rest
    ]


def of_several_models(rows: Iterable[Convolution | Unshaped]) -> bool:
    return len({r.model for r in rows if isinstance(r, Convolution) and r.layer is not None}) > 1


def main_table(
    every_row: list[Convolution | Unshaped], heading: str, summary: list[str], remarks: list[str]
) -> Table:
    folds = _folded(every_row)
    rows = [fold.row for fold in folds]
    settings = Counter(describe_setting(r.problem) for r in every_row if isinstance(r, Convolution))
    usual = settings.most_common(1)[0][0] if settings else None
    several_models = of_several_models(rows)

    def shape(fold: _Fold) -> str:
        row = fold.row
        setting = describe_setting(row.problem) if isinstance(row, Convolution) else usual
        return fold.shape + (f" ({setting})" if setting != usual else "")

    columns = {
        "layer": [layer_label(row, several_models) for row in rows],
        "shape": list(map(shape, folds)),
        "pass": [SHORT.get(row.pass_, row.pass_) for row in rows],
        "algorithm": [fold.algorithm for fold in folds],
        "chosen": [fold.chosen for fold in folds],
        "scratch": [show_bytes(r.workspace if isinstance(r, Convolution) else None) for r in rows],
        "calls": [f"{row.calls:,}" for row in rows],
        "check": [check_label(row) for row in rows],
    }
    notes = [SHAPE_KEY] if usual else []
    if any(row.device_us is not None for row in rows):
        weighed_by, weights = "time", [row.total_us or 0 for row in rows]
        total = sum(weights) or 1
        columns["us"] = [show_us(row.device_us) for row in rows]
        columns["share"] = [show_share(row.total_us, total) for row in rows]
        notes.append(TIME_KEY)
    else:
        weighed_by = "FLOPs"
        weights = [fold.flops for fold in folds]
    if len(rows) < len(every_row):
        notes.append(FOLD_KEY)
    # A trace knows neither who chose nor the scratch memory, and often no layers.
    columns = filled_columns(columns)
    return Table(
        heading + (f" Convolutions are {usual} unless marked." if usual else ""),
        list(columns),
        list(zip(*columns.values(), strict=True)),
        notes + remarks,
        summary,
        weights,
        weighed_by,
        repeating=list(columns).index("pass"),
    )


def trial_table(row: Convolution) -> Table:
    rows = []
    for trial in row.trials:
        mark = "failed" if trial.failed else "picked" if trial.algorithm == row.algorithm else ""
        rows.append([trial.algorithm, show_us(trial.pytorch_us), show_bytes(trial.workspace), mark])
    took = show_duration(1e6 * row.tuning_seconds)
    title = f"{layer_label(row)}: {row.problem}; tuning took {took}"
    return Table(title, ["trial", "PyTorch's us", "scratch", ""], rows)
