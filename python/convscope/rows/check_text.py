"""What the checks of a recording come to, in words: where the trouble began, and a workaround."""

from __future__ import annotations

import glob
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from convscope.rows.check import Check
from convscope.rows.row import Convolution, algorithm_label, layer_label
from convscope.rows.workarounds import rule_for, workarounds
from convscope.values.problem import describe_setting, describe_shape
from convscope.values.units import plural
from convscope.values.words import Note, Verdict

# A scaler halves its scale until the gradients fit, and then tries a larger one now and then.
SCALER_START, SCALER_SHARE = 30, 0.01
# TF32 leaves about 3e-4, and float32 about 1e-7.
BEYOND_FLOAT32 = 2e-5


class FirstVerdict(NamedTuple):
    """The first call of a row that got one verdict."""

    row: Convolution
    check: Check

    def __str__(self) -> str:
        row, check = self
        layer = "" if row.layer is None else f"layer {layer_label(row)}, "
        part = " (the bias's gradient)" if check.in_bias_gradient else ""
        return (
            f"step {check.step}, {layer}{row.pass_}{part}, {algorithm_label(row)}, on "
            f"{describe_shape(row.problem)} {describe_setting(row.problem)}: "
            f"{check.detail or check.verdict}."
        )


def events(rows: Sequence[Convolution]) -> list[FirstVerdict]:
    """All that were not ok, in the order of execution."""
    found = [
        FirstVerdict(row, c) for row in rows if row.check for c in (row.check, *row.check.milder)
    ]
    return sorted((e for e in found if e.check.verdict != Verdict.OK), key=lambda e: e.check.order)


def _origin(event: FirstVerdict) -> str:
    """Of a NaN or Inf that no checked convolution was seen to make."""
    if event.check.verdict == Verdict.OVERFLOW:
        return "The algorithm is not at fault: use a wider type there, or smaller values."
    if {"weight", "bias"} & set(event.check.non_finite):
        return "The algorithm is not at fault: look at the optimizer, or the saved weights."
    if "grad_output" in event.check.non_finite:
        return "The algorithm is not at fault: look at the loss, and what follows this layer."
    return "The algorithm is not at fault: look at the data, and what comes before this layer."


def _scaled_overflows(non_finite: list[FirstVerdict]) -> list[FirstVerdict]:
    """Those that look like loss scaling's: few, in float16 gradients, and reaching no weight."""
    forward = [event for event in non_finite if event.row.pass_ == "forward"]
    if forward and {"weight", "bias"} & set(forward[0].check.non_finite):
        return []
    early = non_finite[: non_finite.index(forward[0])] if forward else non_finite
    few = all(e.check.count <= SCALER_START + SCALER_SHARE * e.row.calls for e in early)
    return early if few and any(e.row.problem.dtype == "float16" for e in early) else []


def findings(rows: Sequence[Convolution], *, only_alarms: bool = False) -> list[str]:
    """Empty if every checked row is ok. Loss scaling's overflows are no alarm."""
    wrong = [event for event in events(rows) if event.check.verdict == Verdict.WRONG]
    # What follows a wrong result may be its consequence.
    non_finite = [
        event
        for event in events(rows)
        if event.check.verdict != Verdict.WRONG
        and (not wrong or event.check.order < wrong[0].check.order)
    ]
    lines = []
    scaled = _scaled_overflows(non_finite)
    if scaled and not only_alarms:
        lines.append(
            f"Float16 gradients overflowed, first in step {scaled[0].check.step}, and no weight "
            "was seen to suffer. Loss scaling does that on purpose to find its scale, and skips "
            "those steps, so with a GradScaler there is nothing to do."
        )
        if any(event.check.count == event.row.calls for event in scaled):
            lines[-1] += " So far it has happened in every step. If that goes on, look at the loss."
    if first := next(iter(non_finite[len(scaled) :]), None):
        lines.append(f"First NaN or Inf: {first} {_origin(first)}")
    if wrong:
        held = " and ".join(wrong[0].check.non_finite)
        lines.append(
            f"First wrong result: {wrong[0]}" + (f" Its {held} held NaN or Inf." if held else "")
        )
        lines += workarounds([event.row for event in wrong if not event.check.in_bias_gradient])
    return lines


def _error(row: Convolution) -> float:
    return (row.check.error if row.check and row.check.verdict == Verdict.OK else None) or 0


def _precision(rows: Sequence[Convolution]) -> list[str]:
    """Empty unless float32 rows ran in TF32, or may have."""
    singles = [
        (row, row.check.tf32) for row in rows if row.check and row.problem.dtype == "float32"
    ]
    shown = [row for row, tf32 in singles if tf32]
    possible = [
        row
        for row, tf32 in singles
        if tf32 is None and Note.TENSOR_CORE in row.notes and _error(row) > BEYOND_FLOAT32
    ]
    if not shown + possible:
        return []
    counts = [f"{len(shown):,}, as their results show"] if shown else []
    if possible:
        counts.append(f"perhaps {len(possible):,}, where long sums or transforms hide the signs")
    worst = max(shown or possible, key=_error)
    where = (
        f"layer {layer_label(worst)}" if worst.layer is not None else describe_shape(worst.problem)
    )
    line = "Float32 rows that ran in TF32, which keeps 10 of an operand's 23 bits: "
    line += ", and ".join(counts) + "."
    if _error(worst):
        line += f" The largest relative error is {_error(worst):.1e}, in {where}, {worst.pass_}."
    if worst.device == "cpu":
        return [
            f"{line} For full float32, set torch.backends.mkldnn.conv.fp32_precision to 'ieee'."
        ]
    which, scope = "every layer", ""
    if worst.layer:
        which, scope = f"{where} alone", f", layers={glob.escape(worst.layer)!r}"
    return [
        f"{line} For full float32 in {which}, give `convscope run` this, or use the block:",
        f"  --ban {shlex.quote(rule_for('tf32', worst, every_pass=True))}",
        f"  with convscope.ban('tf32'{scope}):",
    ]


def check_summary(rows: Sequence[Convolution]) -> list[str]:
    """Empty unless the recording was made with checks."""
    verdicts = Counter(row.check.verdict for row in rows if row.check)
    excuses = Counter(row.unchecked for row in rows if row.unchecked and not row.check)
    partly = Counter(row.unchecked for row in rows if row.unchecked and row.check)
    lines = []
    if verdicts:
        counts = ", ".join(f"{count:,} {verdict}" for verdict, count in verdicts.most_common())
        lines.append(f"Rows checked against float64, by their worst verdict: {counts}.")
    lines += [f"Not checked, since {why}: {plural(n, 'row')}." for why, n in excuses.items()]
    lines += [
        f"A call went unchecked, since {why}, in {plural(n, 'other row')}."
        for why, n in partly.items()
    ]
    if verdicts and (replayed := sum(row.replayed_calls for row in rows)):
        lines.append(
            f"Replays of CUDA graphs cannot be checked, and they made {replayed:,} of the "
            f"{sum(row.calls for row in rows):,} calls. To check those steps, run without graphs."
        )
    return lines + findings(rows) + _precision(rows)
