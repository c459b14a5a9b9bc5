"""A saved table from problem to algorithm, for each GPU model and cuDNN version."""

from __future__ import annotations

import json
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from convscope.errors import InputError, as_input_error
from convscope.picks.page import PickRow, picks_page
from convscope.picks.provenance import FROZEN, Provenance, kernels_version
from convscope.results.recording import Recording
from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.families import FEW_SIZES, by_family, describe_range
from convscope.values.flat import Columns, columns_of
from convscope.values.ids import Selector
from convscope.values.page import Page
from convscope.values.problem import (
    FULL_ALIGNMENT,
    SHORT,
    Problem,
    canonical,
    describe_setting,
)
from convscope.values.table import SavedResult, Table
from convscope.values.units import commonest, show_ratio, show_us
from convscope.values.words import FUSED, Basis


def in_any_batch(problem: Problem) -> Problem:
    """The same for all the problems that one batch-invariant pick covers."""
    return canonical(problem).replace(input=(0, *problem.input[1:]), alignment=FULL_ALIGNMENT)


@dataclass(frozen=True)
class Pick:
    """The `algorithm` for one `problem`. Tuning gives an exact id; by hand, any selector will do.

    layer: limits it to the layer of this name.
    time_us: its measured device time.
    heuristic, heuristic_us: what benchmark=False runs, and its time beside this one's.
    source: "frozen", or the options of the tune that made it, with "unfinished" if it is to be
        tuned again.
    batches: makes it a pick for every batch size. These are the smallest and the largest for which
        it was seen to give a sample the same bits.
    fastest_us: for such a pick, the time of the fastest algorithm, invariant or not.
    sizes: other input shapes that its tune was given and did not time. They run this pick where
        that is safe, even without `nearby`, and otherwise take the heuristic's.
    kernels: the version of convscope's own kernels that it uses, when tuned. None means 1.
    stand_in: an algorithm that needs no plan, for the first calls at a nearby size.
    """

    problem: Problem
    algorithm: str
    layer: str | None = None
    time_us: float | None = None
    heuristic: str | None = None
    heuristic_us: float | None = None
    source: str | None = None
    batches: tuple[int, int] | None = None
    fastest_us: float | None = None
    sizes: tuple[tuple[int, ...], ...] | None = None
    kernels: int | None = None
    stand_in: str | None = None

    def key(self) -> tuple[Problem, str | None]:
        return (in_any_batch if self.batches else canonical)(self.problem), self.layer

    def other_problems(self) -> list[Problem]:
        """One for each of its `sizes`."""
        problem = canonical(self.problem)
        return [problem.with_input(size) for size in self.sizes or ()]


@dataclass
class Section:
    """The `picks` for one `gpu` model (its name) and `cudnn` version (91900 for 9.19.0)."""

    gpu: str
    cudnn: int
    picks: list[Pick] = field(default_factory=list)


@dataclass(repr=False)
class Picks(SavedResult):
    """A table from problem to algorithm. It iterates over every Pick.

    environments: a Section for each GPU model and cuDNN version.
    notes: what tuning or freezing had to report. They are not saved.
    saving: for a recording's tune, a sentence that predicts the gain of a step. Nor is that.
    account: for a tune, a sentence that counts what became of its problems. Nor that.
    """

    environments: list[Section] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.notes: list[str] = []
        self.saving: str | None = None
        self.account: str | None = None

    @classmethod
    def load(cls, path: files.PathLike) -> Picks:
        return picks_from_document(files.read_json(path), path)

    @classmethod
    def from_recording(cls, recording: Recording) -> Picks:
        """Freezes what ran. Where a layer ran two algorithms, it warns and keeps the commoner."""
        environment = recording.environment
        if recording.basis != Basis.OBSERVED:
            raise InputError("This recording is a prediction. Only observed picks can be frozen.")
        calls: dict[Problem, dict[str | None, Counter[str]]] = {}
        for row in recording:
            if row.algorithm and row.device != "cpu" and row.backend != FUSED:
                by_layer = calls.setdefault(canonical(row.problem), defaultdict(Counter))
                by_layer[row.layer][row.algorithm] += row.calls
        if not calls or not environment.gpu or not environment.cudnn:
            raise InputError("This recording holds no picks made on a GPU, so none can be frozen.")
        picks, frozen = Picks(), []
        if any(row.backend == FUSED for row in recording):
            picks.notes.append("Fused calls were left out: their engines run nothing unfused.")
        for problem, by_layer in calls.items():
            usual = sum(by_layer.values(), Counter[str]()).most_common(1)[0][0]
            frozen.append(Pick(problem, usual, source=FROZEN))
            for layer, counts in by_layer.items():
                own = counts.most_common(1)[0][0] if layer is not None else usual
                if own != usual:
                    frozen.append(Pick(problem, own, layer, source=FROZEN))
                if set(counts) != {own}:
                    ran = ", ".join(f"{name} ({n} calls)" for name, n in counts.items())
                    site = f"{layer or ''} {problem}".strip()
                    picks.notes.append(f"Conflicting picks for {site}: {ran}. Kept {own}.")
        merge(picks, Section(environment.gpu, environment.cudnn, frozen))
        warn_of_notes(picks.notes)
        return picks

    def save(self, path: files.PathLike) -> None:
        """Merges into the file under a lock. Picks already there stay, unless replaced.

        A name that ends in .csv gets a table of these picks alone.
        """
        import filelock

        if files.form_named_by(path) in (files.PAGE, files.CSV):
            super().save(path)
            return
        files.check_writable(path)
        target = Path(os.path.realpath(path))
        lock = target.with_name(f".{target.name[:100]}.lock")
        with as_input_error(f"Cannot lock {path} to write it", OSError), filelock.FileLock(lock):
            merged = load_if_present(path)
            merge(merged, *self.environments)
            files.write_text(path, files.dump_json(merged.to_dict(), depth=4) + "\n", "picks")

    def to_dict(self) -> dict[str, Any]:
        data = schema.to_document("picks", self)
        data["environments"].sort(key=lambda section: (section["gpu"], section["cudnn"]))
        for section in data["environments"]:
            rows = [{k: v for k, v in pick.items() if v is not None} for pick in section["picks"]]
            section["picks"] = sorted(
                rows, key=lambda p: json.dumps([p["problem"], p.get("layer"), p.get("batches")])
            )
        return data

    def __iter__(self) -> Iterator[Pick]:
        return (pick for section in self.environments for pick in section.picks)

    def __len__(self) -> int:
        return sum(len(section.picks) for section in self.environments)

    def _rows(self) -> Iterator[tuple[Pick, PickRow]]:
        for section in self.environments:
            where = Environment(section.gpu, section.cudnn)
            for pick in section.picks:
                yield pick, PickRow(where, *(getattr(pick, name) for name in PickRow._fields[1:]))

    def _flat_rows(self) -> list[dict[str, Any]]:
        rows = []
        for pick, row in self._rows():
            data, least = schema.to_data(pick), row.floor
            problem = data.pop("problem")
            data["sizes"] = ["x".join(map(str, size)) for size in data["sizes"] or ()]
            data |= {"gain": row.gain, "floor_us": least and least.time_us}
            rows.append({"gpu": row.where.gpu, "cudnn": row.where.cudnn, **problem, **data})
        return rows

    def _columns(self) -> Columns:
        return {"gpu": str, "cudnn": int} | columns_of(Pick) | {"gain": float, "floor_us": float}

    def _remarks(self) -> list[str]:
        return list(filter(None, [self.saving, *self.notes, self.account]))

    def _page(self) -> Page:
        return picks_page([row for _, row in self._rows()], self._remarks())

    def _tables(self) -> list[Table]:
        tables = list(map(_table, self.environments)) or [Table("No picks.", [], [])]
        tables[-1].notes = [*tables[-1].notes, *self._remarks()]
        return tables


def _invariance_note(picks: list[Pick]) -> str:
    note = (
        "A pick with batches runs at every batch size, and gave a sample the same bits across that "
        "range. Cost is its time over the fastest algorithm's."
    )
    times = [(p.time_us, p.fastest_us) for p in picks if p.time_us and p.fastest_us]
    if not times:
        return note
    held, free = map(sum, zip(*times, strict=True))
    return f"{note} With one call of each, they cost {show_ratio(held, free)}."


def _folded(picks: list[Pick]) -> list[list[Pick]]:
    """A row for each pick, but one for a family with many sizes."""
    rows: dict[object, list[Pick]] = {}
    families = by_family((p for p in picks if not p.layer and not p.batches), lambda p: p.problem)
    first_of = {
        id(pick): id(family[0])
        for family in families.values()
        if len(family) > FEW_SIZES or any(pick.sizes for pick in family)
        for pick in family
    }
    for pick in picks:
        rows.setdefault(first_of.get(id(pick), id(pick)), []).append(pick)
    return list(rows.values())


def _label(row: list[Pick]) -> str:
    first, sizes = row[0], {size for p in row for size in (p.problem.input, *(p.sizes or ()))}
    label = f"{describe_range(first.problem, sizes)} {describe_setting(first.problem)}"
    timed = sum(pick.time_us is not None for pick in row)
    count = f", {len(sizes):,} sizes, {timed:,} timed" if len(sizes) > 1 else ""
    return f"{first.layer or first.problem.name} {label}{count}".strip()


def _mean(times: list[float | None]) -> float | None:
    return None if None in times else sum(filter(None, times)) / len(times)


def _provenance(pick: Pick) -> Provenance:
    """One that was written by hand counts as untimed."""
    return Provenance.parse(pick.source) or Provenance(None)


def _table(section: Section) -> Table:
    shown = [pick for pick in section.picks if not _provenance(pick).for_compiled] or section.picks
    rows = _folded(shown)
    picks = [row[0] for row in rows]
    times = [_mean([pick.time_us for pick in row]) for row in rows]
    columns = {
        "problem": list(map(_label, rows)),
        "pass": [SHORT[p.problem.pass_] for p in picks],
        "algorithm": [commonest(Counter(pick.algorithm for pick in row)) for row in rows],
        "us": list(map(show_us, times)),
        "gain": [
            show_ratio(_mean([pick.heuristic_us for pick in row]), time)
            for row, time in zip(rows, times, strict=True)
        ],
    }
    notes = ["Gain is over PyTorch's pick with benchmark=False."]
    if more := len(section.picks) - len(shown):
        notes.append(f"JSON and CSV have {more:,} more, for the forms that compiled code asks for.")
    if len(rows) < len(shown):
        notes.append("A row with several sizes has the mean of those that were timed.")
    if any(p.batches for p in picks):
        columns["batches"] = ["-".join(map(str, p.batches or ())) or "-" for p in picks]
        columns["cost"] = [show_ratio(p.time_us, p.fastest_us) for p in picks]
        notes.append(_invariance_note(picks))
    return Table(
        f"Picks for {Environment(section.gpu, section.cudnn)}; times are measured.",
        list(columns),
        list(zip(*columns.values(), strict=True)),
        notes,
        weights=[time or 0 for time in times],
        weighed_by="time",
    )


class PicksWarning(UserWarning):
    """Repeats the `notes` of new picks, for a caller who may never print them."""


def warn_of_notes(notes: list[str]) -> None:
    if notes:
        warnings.warn("convscope: " + " ".join(notes), PicksWarning, stacklevel=3)


def section_for(picks: Picks, gpu: str | None, cudnn: int | None) -> Section | None:
    return next((s for s in picks.environments if (s.gpu, s.cudnn) == (gpu, cudnn)), None)


def is_finished(pick: Pick) -> bool:
    """Tuned to the end, and with kernels no older than today's."""
    provenance = _provenance(pick)
    is_current = (pick.kernels or 1) >= kernels_version(pick.algorithm, pick.stand_in)
    return is_current and provenance.tuned and provenance.finished


def _outdated_by(covered: set[Problem], pick: Pick) -> Pick | None:
    """What is left of a pick once newer ones stand for these sizes. People's own picks stay."""
    if not covered or pick.batches or Provenance.parse(pick.source) is None:
        return pick
    sizes = tuple(other.input for other in pick.other_problems() if other not in covered)
    if not sizes and canonical(pick.problem) in covered:
        return None
    return replace(pick, sizes=sizes or None)


def merge(into: Picks, *sections: Section) -> None:
    """A new pick replaces the one for its problem and layer, and takes over its sizes."""
    for given in sections:
        section = section_for(into, given.gpu, given.cudnn)
        if section is None:
            section = Section(given.gpu, given.cudnn)
            into.environments.append(section)
        new = {pick.key(): pick for pick in given.picks}
        # A frozen pick for one layer would hide the tuned pick for its problem.
        tuned = {key[0] for key, pick in new.items() if _provenance(pick).tuned}
        old = {p.key(): p for p in section.picks if p.source != FROZEN or p.key()[0] not in tuned}
        covered = {other for p in new.values() if is_finished(p) for other in p.other_problems()}
        kept = {key: left for key, p in old.items() if (left := _outdated_by(covered, p))}
        for key in kept.keys() & new.keys():
            if sizes := kept[key].sizes:
                both = dict.fromkeys((*sizes, *(new[key].sizes or ())))
                new[key] = replace(new[key], sizes=tuple(both))
        section.picks = list((kept | new).values())


def _checked(pick: Pick) -> Pick:
    own = pick.problem.input
    for size in pick.sizes or ():
        if len(size) != len(own) or size[1] != own[1] or min(size) < 1:
            raise InputError(f"{list(size)} in `sizes` is no input of {pick.problem}.")
    pick.other_problems()  # each must fit the filter
    any_size = str(Selector.parse(pick.stand_in)) if pick.stand_in else None
    return replace(pick, algorithm=str(Selector.parse(pick.algorithm)), stand_in=any_size)


def picks_from_document(data: object, path: files.PathLike) -> Picks:
    read = schema.from_document(Picks, "picks", data, path)
    for section in read.environments:
        with as_input_error(str(path), InputError):
            section.picks = list(map(_checked, section.picks))
    picks = Picks()
    merge(picks, *read.environments)
    return picks


def load_if_present(path: files.PathLike) -> Picks:
    """A file that is there must be sound: it is never overwritten unread."""
    return Picks.load(path) if os.path.isfile(path) and os.path.getsize(path) else Picks()
