"""The algorithms for a problem: listed, and perhaps timed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from convscope.values import schema
from convscope.values.environment import Environment
from convscope.values.flat import PROBLEM_COLUMNS, Columns, columns_of
from convscope.values.ids import AlgorithmId
from convscope.values.problem import Problem
from convscope.values.table import Result, Table
from convscope.values.units import show_bytes, show_ratio, show_us
from convscope.values.words import Basis, Status

# Notes that nearly every engine has, or that repeat another. JSON and CSV keep them.
QUIET_NOTES = ("strict_nan_propagation", "winograd_tile")


@dataclass
class Candidate:
    """One algorithm for one problem.

    id: what `force` takes.
    notes: what cuDNN and the result check say of it, such as tensor_core or loses_nan_or_inf.
    ranks: its place in each of cuDNN's lists (A, fallback, B, legacy), from 1.
    workspace: bytes of scratch memory.
    eligible, reason: whether PyTorch may pick it, and why not.
    allowed: false if it breaks the user's settings, or PyTorch bans it.
    status, detail: ok, wrong, crashed, hung, skipped, refused or listed; and why it is not ok.
    error: relative L2 error against float64, on the worst kind of test data.
    time_us, spread_us, samples: median device time, its interquartile range, and their number.
    host_us: the host's time to queue one call.
    tied: too close to call against the fastest.
    legacy_find_us: cuDNN's own figure, which tends to be high.
    """

    id: AlgorithmId
    notes: tuple[str, ...] = ()
    ranks: dict[str, int] = field(default_factory=dict)
    workspace: int | None = None
    eligible: bool = False
    reason: str | None = None
    allowed: bool = True
    status: Status = Status.LISTED
    detail: str | None = None
    error: float | None = None
    time_us: float | None = None
    spread_us: float | None = None
    host_us: float | None = None
    samples: int = 0
    tied: bool = False
    legacy_find_us: float | None = None

    def __post_init__(self) -> None:
        self.id, self.status = AlgorithmId(self.id), Status(self.status)

    def to_dict(self) -> dict[str, Any]:
        return dict(schema.to_data(self))


@dataclass(frozen=True)
class Knob:
    """The values of one knob: `k{type}` goes from `minimum` to `maximum` in steps of `stride`."""

    type: int
    minimum: int
    maximum: int
    stride: int


@dataclass(frozen=True)
class Engine:
    """One of cuDNN's engines: its `id`, `notes` and `knobs`, or its `refusal` of the problem."""

    id: AlgorithmId
    notes: tuple[str, ...] = ()
    knobs: tuple[Knob, ...] = ()
    refusal: str | None = None


@dataclass(repr=False)
class Candidates(Result):
    """The algorithms for a `problem`, in an `environment`. It iterates over `candidates`.

    basis: listed (on a real GPU), predicted (from a description of one) or measured.
    backend: where PyTorch sends this problem.
    predicted, reliable: what benchmark=False would pick; false where that is often wrong.
    notes: remarks on the whole list.
    candidates: in cuDNN's order when listed; fastest first when measured.
    engines: every engine with its knob ranges, if they were asked for.
    """

    environment: Environment
    problem: Problem
    basis: Basis
    backend: str | None = None
    predicted: AlgorithmId | None = None
    reliable: bool = True
    notes: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)
    engines: list[Engine] | None = None

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self.candidates)

    def __len__(self) -> int:
        return len(self.candidates)

    def __getitem__(self, index: int) -> Candidate:
        return self.candidates[index]

    @property
    def best(self) -> Candidate | None:
        """The fastest that gave the right result."""
        return next((c for c in self.candidates if c.status == Status.OK), None)

    def _flat_rows(self) -> list[dict[str, Any]]:
        shared = {**self.problem.to_dict(), "basis": self.basis}
        return [{**shared, **c.to_dict(), "predicted": c.id == self.predicted} for c in self]

    def _columns(self) -> Columns:
        return PROBLEM_COLUMNS | {"basis": str} | columns_of(Candidate) | {"predicted": bool}

    def _tables(self) -> list[Table]:
        name = f"{self.problem.name}: " if self.problem.name else ""
        how = {Basis.LISTED: "Listed, not run, on", Basis.MEASURED: "Measured on"}
        title = f"{name}{self.problem}. {how.get(self.basis, 'Predicted for')} {self.environment}."
        table = self._measured(title) if self.basis == Basis.MEASURED else self._listed(title)
        return [table, *([_engine_table(self.engines)] if self.engines is not None else [])]

    def _listed(self, title: str) -> Table:
        rows = [
            [
                c.id,
                " ".join(f"{name}:{place}" for name, place in c.ranks.items()) or "-",
                show_bytes(c.workspace),
                _notes(c.notes),
                f"refused: {c.detail}" if c.detail else "yes" if c.eligible else f"no: {c.reason}",
            ]
            for c in self
        ]
        caveat = "" if self.reliable else " (unreliable)"
        pick = f"Predicted pick with benchmark=False: {self.predicted or 'none'}{caveat}."
        columns = ["algorithm", "rank", "scratch", "notes", "may PyTorch pick it?"]
        return Table(title, columns, rows, [pick, *self.notes])

    def _measured(self, title: str) -> Table:
        best = self.best
        rows = []
        for c in self:
            if c.time_us is None:
                continue
            verdict = (
                "WRONG"
                if c.status == Status.WRONG
                else show_ratio(c.time_us, best.time_us if best else None)
            )
            rows.append(
                [
                    f"{c.id} *" if c.id == self.predicted else c.id,
                    show_us(c.time_us),
                    show_us(c.spread_us if c.samples > 1 else None),
                    "tie" if c.tied else verdict,
                    show_us(c.host_us),
                    show_bytes(c.workspace),
                    _notes(c.notes),
                ]
            )
        troubles: dict[str, list[str]] = {}
        for c in self:
            if c.status != Status.OK:
                troubles.setdefault(f"{c.status.capitalize()}, {c.detail}", []).append(c.id)
        notes = [f"{why}: {', '.join(ids)}" for why, ids in troubles.items()]
        if any(c.id == self.predicted and c.time_us is not None for c in self):
            notes.insert(0, "* Predicted to be PyTorch's pick with benchmark=False.")
        columns = ["algorithm", "GPU us", "spread", "vs best", "host us", "scratch", "notes"]
        if self.environment.gpu == "cpu":
            columns[1] = "CPU us"
        return Table(title, columns, rows, notes + self.notes)


def _notes(notes: tuple[str, ...]) -> str:
    return ", ".join(n.replace("_", " ") for n in notes if not n.startswith(QUIET_NOTES))


def _engine_table(engines: list[Engine]) -> Table:
    def knob_text(knob: Knob) -> str:
        step = f"/{knob.stride}" if knob.stride > 1 else ""
        return f"k{knob.type}={knob.minimum}..{knob.maximum}{step}"

    rows = [
        [
            e.id,
            _notes(e.notes),
            f"refused: {e.refusal}" if e.refusal else " ".join(map(knob_text, e.knobs)),
        ]
        for e in engines
    ]
    note = "A knob value in range may still be refused."
    return Table("Every engine for this pass", ["engine", "notes", "knob ranges"], rows, [note])


@dataclass(repr=False)
class CandidateLists(Result):
    """What `list` and `find` print: one result for each problem, in the order given."""

    results: list[Candidates]

    def to_dict(self) -> dict[str, Any]:
        results = [result.to_dict() for result in self.results]
        environments = [result.pop("environment") for result in results]
        return {"environment": environments[0], "results": results}

    def _tables(self) -> list[Table]:
        return [table for result in self.results for table in result._tables()]

    def _flat_rows(self) -> list[dict[str, Any]]:
        return [row for result in self.results for row in result._flat_rows()]
