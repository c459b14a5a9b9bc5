"""What changed between two runs, ranks or torch versions."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from convscope.errors import InputError
from convscope.picks.file import in_any_batch
from convscope.report import compiling
from convscope.report.divergence import compare_bits
from convscope.report.saved import Saved, load
from convscope.results.comparison import Choice, Comparison
from convscope.results.divergence import Agreement, Divergence
from convscope.results.recording import Recording
from convscope.results.recording_table import mean_call_us
from convscope.rows.kernel_names import short_name
from convscope.rows.row import Convolution, pick_is_unknown
from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.files import PathLike
from convscope.values.flat import Columns, columns_of
from convscope.values.ids import AlgorithmId
from convscope.values.layer_names import plain_name
from convscope.values.problem import SHORT, Problem, describe_setting, describe_shape, site_problem
from convscope.values.table import Result, Table
from convscope.values.units import show_us
from convscope.values.words import Basis, KernelKind

# Two sittings of one algorithm can differ by this much.
NOISE_PERCENT = 3.0
NOISE_US = 0.5

Site = tuple[str | None, Problem]


@dataclass
class Side:
    """What ran for one layer and problem, in one of the two files.

    setting: its type, layout, alignment and flags.
    backends, algorithms: those that ran it.
    time_us, spread_us: the GPU time of one call, and how much that varied, where measured.
    unknown: cuDNN ran an algorithm whose id could not be observed.
    descriptions: the algorithms in words, in a recording.
    kernels: the names of the kernels of the convolution proper, in a timed recording or a trace.
    batch: its batch size.
    """

    setting: str
    backends: list[str] = field(default_factory=list)
    algorithms: list[AlgorithmId] = field(default_factory=list)
    time_us: float | None = None
    spread_us: float | None = None
    unknown: bool = False
    descriptions: list[str] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    batch: int | None = None


Pair = tuple[Site, Side | None, Side | None]


@dataclass
class Change:
    """One layer and problem that differs.

    layer: its name, or None.
    problem: as it is in the second file, unless it was removed.
    before, after: each file's Side, or None where it is missing.
    changes: some of added, removed, setting, backend, pick, unknown, incomparable, slower, faster
        and failed.
    percent: how much slower it became, where both sides have a time.
    """

    layer: str | None
    problem: Problem
    before: Side | None
    after: Side | None
    changes: list[str]
    percent: float | None = None


@dataclass(repr=False)
class Diff(Result):
    """What changed from one file to another.

    before, after: the two environments.
    unchanged: how many layers and problems are the same in both.
    timed: how many have a time on both sides.
    changes: a Change for each of the others.
    notes: what was compared, and what could not be.
    divergence: the first call in which two checked recordings differ. None if none was found to.
    agreement: how many calls were compared for that. None unless both are observed recordings.
    """

    before: Environment
    after: Environment
    unchanged: int
    timed: int
    changes: list[Change]
    notes: list[str]
    divergence: Divergence | None = None
    agreement: Agreement | None = None

    def to_dict(self) -> dict[str, Any]:
        data = super().to_dict()
        if found := data["divergence"]:
            for call in filter(None, [found, found["last_agreed"], *found["varying"]]):
                call["pass"] = call.pop("pass_")
        return data

    def regressions(self, percent: float) -> list[Change]:
        """Those slower by more than this, and those that no longer run at all."""
        return [
            c
            for c in self.changes
            if "failed" in c.changes or ("slower" in c.changes and (c.percent or 0) > percent)
        ]

    def _flat_rows(self) -> list[dict[str, Any]]:
        rows = []
        for data in schema.to_data(self.changes):
            sides = {
                f"{side}_{k}": v
                for side in ("before", "after")
                for k, v in (data.pop(side) or {}).items()
            }
            rows.append(data.pop("problem") | data | sides)
        return rows

    def _columns(self) -> Columns:
        sides = columns_of(Side, "before_") | columns_of(Side, "after_")
        return columns_of(Change, without=["before", "after"]) | sides

    def _tables(self) -> list[Table]:
        def side_text(side: Side | None, change: Change) -> str:
            if side is None:
                return "-"
            words = [side.setting] if "setting" in change.changes else []
            if _batches_differ(change.before, change.after):
                words.insert(0, f"batch {side.batch}:")
            if "backend" in change.changes or not (side.algorithms or side.kernels):
                words += side.backends
            words += side.algorithms or (
                side.descriptions if side.kernels or "inductor" in side.backends else []
            )
            if side.time_us:
                words.append(f"({show_us(side.time_us)} us)")
            return " ".join(words)

        rows = [
            [
                f"{c.layer or ''} {describe_shape(c.problem)}".strip(),
                SHORT[c.problem.pass_],
                side_text(c.before, c),
                side_text(c.after, c),
                ", ".join(
                    f"{c.percent:+.0f}%" if word in ("slower", "faster") else word
                    for word in c.changes
                ),
            ]
            for c in self.changes
        ]
        title = f"From {self.before} to {self.after}: {len(rows)} differ, {self.unchanged} do not."
        table = Table(title, ["layer", "pass", "before", "after", "change"], rows, self.notes)
        return [table, Table("", [], [], self.agreement.notes)] if self.agreement else [table]


def _batches_differ(old: Side | None, new: Side | None) -> bool:
    return old is not None and new is not None and old.batch != new.batch


def _recorded_side(rows: list[Convolution]) -> Side:
    kernels = (k for row in rows for k in row.kernels if k.kind == KernelKind.CONVOLUTION)
    return Side(
        describe_setting(rows[0].problem),
        backends=sorted({row.backend for row in rows}),
        algorithms=sorted({row.algorithm for row in rows if row.algorithm}),
        time_us=mean_call_us(rows),
        unknown=any(map(pick_is_unknown, rows)),
        descriptions=sorted({row.description for row in rows}),
        kernels=sorted({short_name(kernel.name) for kernel in kernels}),
        batch=rows[0].problem.input[0],
    )


def _sides(result: Recording | Comparison, chooser: str) -> dict[Site, Side]:
    if isinstance(result, Recording):
        rows: dict[Site, list[Convolution]] = {}
        for row in result:
            layer = row.layer and plain_name(row.layer)
            rows.setdefault((layer, site_problem(row.problem)), []).append(row)
        return {site: _recorded_side(own) for site, own in rows.items()}
    sides: dict[Site, Side] = {}
    for compared in result:
        choice = compared.choices.get(chooser, Choice())
        algorithms = [AlgorithmId(choice.algorithm)] if choice.algorithm else []
        backends = ["cudnn" if a.is_cudnn else "route" if a.route else str(a) for a in algorithms]
        setting, batch = describe_setting(compared.problem), compared.problem.input[0]
        side = Side(setting, backends, algorithms, choice.time_us, choice.spread_us, batch=batch)
        layers: list[str | None] = [*compared.layers] or [None]
        for layer in layers:
            sides[layer and plain_name(layer), site_problem(compared.problem)] = side
    return sides


def _pairs(before: dict[Site, Side], after: dict[Site, Side]) -> list[Pair]:
    """A site whose dtype, layout, flags or batch changed is still the same site."""
    partners = {site: site for site in after if site in before}
    for likeness in (
        compiling.geometry,
        in_any_batch,
        lambda p: in_any_batch(compiling.geometry(p)),
    ):
        taken, unmatched = set(partners.values()), defaultdict(list)
        for site in before:
            if site not in taken:
                unmatched[site[0], likeness(site[1])].append(site)
        for site in after:
            if site not in partners and (relatives := unmatched[site[0], likeness(site[1])]):
                partners[site] = relatives.pop(0)
    taken = set(partners.values())
    return [
        *((s, before[partners[s]] if s in partners else None, side) for s, side in after.items()),
        *((site, side, None) for site, side in before.items() if site not in taken),
    ]


def _recorded_pairs(before: Recording, after: Recording, notes: list[str]) -> list[Pair]:
    """Adds to `notes`."""
    if before.step and after.step:
        notes.append(compiling.step_change(before.step, after.step))
    if compiling.only_one_is_compiled(before, after):
        if all(any(row.device_us for row in side) for side in (before, after)):
            notes.append(compiling.BIAS_NOTE)
        before, after = compiling.without_bias(before), compiling.without_bias(after)
    before, after = compiling.named_like(before, after), compiling.named_like(after, before)
    return [
        (site, old or _replaced_side(site, new, before), new or _replaced_side(site, old, after))
        for site, old, new in _pairs(_sides(before, ""), _sides(after, ""))
    ]


def _replaced_side(site: Site, other: Side | None, recording: Recording) -> Side | None:
    """For a layer that has no row, because Inductor runs it. Only the other side has its shape."""
    layer, problem = site
    for one in recording.replaced:
        if other and layer is not None and one.layer == layer and problem.pass_ in one.passes:
            words = [one.description]
            return Side(
                other.setting,
                ["inductor"],
                [],
                one.device_us,
                descriptions=words,
                batch=other.batch,
            )
    return None


def _time_gained(change: Change) -> float:
    old_us, new_us = (side and side.time_us for side in (change.before, change.after))
    return old_us - new_us if old_us and new_us else 0.0


def _has_engine_number(algorithm: AlgorithmId) -> bool:
    """Such an id means nothing under another cuDNN version or GPU."""
    return algorithm.innermost.engine is not None


def _change(site: Site, old: Side | None, new: Side | None, same_numbers: bool) -> Change:
    change = Change(*site, old, new, [])
    if old is None or new is None:
        change.changes.append("added" if old is None else "removed")
        return change
    if old.setting != new.setting:
        change.changes.append("setting")
    if old.backends != new.backends:
        change.changes.append("backend")
    elif old.unknown or new.unknown:
        if not (old.kernels and new.kernels):
            change.changes.append("unknown")
        elif old.kernels != new.kernels:
            change.changes.append("pick")
    elif not same_numbers and any(map(_has_engine_number, old.algorithms + new.algorithms)):
        change.changes.append("incomparable")
    elif old.algorithms != new.algorithms:
        change.changes.append("pick")
    # A comparison times whatever can run. A recording's row ran, whether timed or not.
    if old.time_us and not new.time_us and not new.descriptions:
        change.changes.append("failed")
    if old.time_us and new.time_us and old.batch == new.batch:
        change.percent = 100 * (new.time_us / old.time_us - 1)
        noise = max(NOISE_US, ((old.spread_us or 0) + (new.spread_us or 0)) / 2)
        if abs(change.percent) > NOISE_PERCENT and abs(new.time_us - old.time_us) > noise:
            change.changes.append("slower" if change.percent > 0 else "faster")
    return change


def diff(before: Saved | PathLike, after: Saved | PathLike) -> Diff:
    """Compares two recordings or traces, or two comparisons, given as results or as files."""
    before, after = (load(s) if isinstance(s, str | os.PathLike) else s for s in (before, after))
    kind = Recording if isinstance(before, Recording) else Comparison
    if not isinstance(before, kind) or not isinstance(after, kind):
        raise InputError("diff takes two recordings, or two comparisons. A trace is a recording.")
    assert isinstance(before, Recording | Comparison) and isinstance(after, Recording | Comparison)
    notes, chooser = [], "heuristic"
    if isinstance(before, Comparison) and isinstance(after, Comparison):
        if all(any("recorded" in r.choices for r in side) for side in (before, after)):
            chooser = "recorded"
        notes.append(
            "Picks and times are "
            + ("the recorded ones." if chooser == "recorded" else "for benchmark=False.")
        )
    for name, side in (("first", before), ("second", after)):
        if isinstance(side, Recording) and side.basis != Basis.OBSERVED:
            notes.append(f"The {name} file is a prediction.")
        if isinstance(side, Recording) and side.unshaped and not side.convolutions:
            raise InputError(" ".join([f"The {name} trace gives no problems.", *side.notes[:1]]))
    old, new = before.environment, after.environment
    same_numbers = (old.gpu, old.cudnn) == (new.gpu, new.cudnn)
    if isinstance(before, Recording) and isinstance(after, Recording):
        pairs = _recorded_pairs(before, after, notes)
    else:
        pairs = _pairs(_sides(before, chooser), _sides(after, chooser))
    changes = [c for c in (_change(*pair, same_numbers) for pair in pairs) if c.changes]
    if compiling.only_one_is_compiled(before, after):
        changes.sort(key=_time_gained)
    if any("incomparable" in change.changes for change in changes):
        notes.append(
            "incomparable: engine numbers belong to one GPU and one cuDNN version, so equal "
            "numbers here need not be the same algorithm."
        )
    if any("unknown" in change.changes for change in changes):
        notes.append("unknown: a pick was not observed, so it may or may not be the same.")
    if any(a and b and a.kernels and b.kernels and (a.unknown or b.unknown) for _, a, b in pairs):
        notes.append("Picks without an id were compared by the names of their kernels.")
    if across := sum(_batches_differ(a, b) for _, a, b in pairs):
        notes.append(
            f"{across} were paired across batch sizes, and their times are not compared. One "
            "algorithm can still give other bits in another batch, which `tune --batch-invariant` "
            "tests."
        )
    timed = sum(
        bool(a and b and a.time_us and b.time_us and a.batch == b.batch) for _, a, b in pairs
    )
    result = Diff(old, new, len(pairs) - len(changes), timed, changes, notes)
    observed = [
        s for s in (before, after) if isinstance(s, Recording) and s.basis == Basis.OBSERVED
    ]
    if len(observed) == 2:
        result.divergence, result.agreement = compare_bits(*observed)
    return result
