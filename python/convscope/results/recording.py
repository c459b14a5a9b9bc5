"""What a program really ran."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from convscope.results.analysis.commands import Commands
from convscope.results.analysis.explainer import explanation_of
from convscope.results.explanation import Explanation
from convscope.results.explanation_text import opening_of
from convscope.results.recording_page import recording_page
from convscope.results.recording_table import main_table
from convscope.results.step_costs import step_shares
from convscope.rows.check_text import check_summary
from convscope.rows.kernel_names import short_name
from convscope.rows.kernels import time_by_kind
from convscope.rows.replaced import Replaced
from convscope.rows.row import Convolution, Step, Unshaped, by_layer, layer_label
from convscope.traces.reader import read_trace
from convscope.traces.stream import is_trace
from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.flat import Columns, FlatRow, columns_of
from convscope.values.floor import floor_in
from convscope.values.page import Page
from convscope.values.problem import Problem, canonical, flops
from convscope.values.table import SavedResult, Table
from convscope.values.units import plural, show_duration
from convscope.values.words import Basis, KernelKind

CHECK_COLUMNS: Columns = {"step": int, "count": int, "error": float, "detail": str, "tf32": bool}


@dataclass(repr=False)
class Recording(SavedResult):
    """What a program ran. Iterating and indexing give its rows.

    environment: the GPU, and the versions of cuDNN and torch.
    basis: observed, or predicted.
    steps: how many steps it covers.
    notes: what could not be seen, and why.
    convolutions: a Convolution for each layer, problem and algorithm, in the order first seen.
    step: the times of one typical Step, or None if not timed.
    unshaped: from a trace without shapes, the Unshaped calls, which have no problem and so no row.
    replaced: the convolutions that Inductor Replaced with code of its own, and so have no row.
    """

    _KIND = "recording"
    _file, _is_trace = "", False  # where it was loaded from, which suggested commands name
    environment: Environment = field(default_factory=Environment)
    basis: Basis = Basis.OBSERVED
    steps: int = 0
    notes: list[str] = field(default_factory=list)
    convolutions: list[Convolution] = field(default_factory=list)
    step: Step | None = None
    unshaped: list[Unshaped] = field(default_factory=list)
    replaced: list[Replaced] = field(default_factory=list)

    @classmethod
    def load(cls, path: files.PathLike) -> Recording:
        """Opens a saved recording, or a torch.profiler trace."""
        if not is_trace(path):
            return recording_from_document(files.read_json(path), path)
        recording = Recording(**read_trace(path)._asdict())
        recording._file, recording._is_trace = os.fspath(path), True
        return recording

    def __iter__(self) -> Iterator[Convolution]:
        return iter(self.convolutions)

    def __len__(self) -> int:
        return len(self.convolutions)

    def __getitem__(self, index: int) -> Convolution:
        return self.convolutions[index]

    def problems(self) -> dict[Problem, int]:
        """The distinct problems, each with its calls."""
        calls: Counter[Problem] = Counter()
        for row in self.convolutions:
            calls[canonical(row.problem)] += row.calls
        return dict(calls)

    def all_rows(self) -> list[Convolution | Unshaped]:
        """The rows, with each layer's passes together, and then the unshaped ones."""
        return [*by_layer(self.convolutions), *self.unshaped]

    def heading(self) -> str:
        where = "Predicted, not observed, for" if self.basis == Basis.PREDICTED else "Observed on"
        return f"{where} {self.environment}."

    def _counts(self) -> list[str]:
        if not (rows := self.all_rows()):
            return []
        layers = {layer_label(row, with_model=True) for row in rows if row.layer is not None}
        return [
            plural(sum(row.calls for row in rows), "call")
            + ("" if self.unshaped else f" of {plural(len(self.problems()), 'problem')}")
            + (f" in {plural(len(layers), 'layer')}" if layers else "")
            + (f", over {plural(self.steps, 'step')}." if self.steps else ".")
        ]

    def summary(self) -> list[str]:
        """The recording in a few sentences: its size, its step, its time and its checks."""
        rows, lines = self.all_rows(), self._counts()
        if self.step:
            lines.append(str(self.step))
        kinds: dict[KernelKind, float] = defaultdict(float)
        for row in rows:
            for kernel in row.kernels:
                kinds[kernel.kind] += row.calls * kernel.time_us
        if total := sum(kinds.values()):
            ranked = sorted(kinds.items(), key=lambda item: -item[1])
            shares = ", ".join(f"{kind} {us / total:.0%}" for kind, us in ranked)
            lines.append(f"The convolutions' time, by kind of kernel: {shares}.")
        return lines + check_summary(self.convolutions)

    def _tables(self) -> list[Table]:
        rows = self.all_rows()
        if not rows:
            return [Table("No convolutions were recorded.", [], [], self.notes, self.summary())]
        return [main_table(rows, self.heading(), self.summary(), self.remarks() + self.notes)]

    def _explanation(self) -> Explanation:
        explanation = explanation_of(self, Commands(recording=self._file or None))
        if self.step and self._is_trace:
            explanation.notes.append("The profiler slows the host, so a trace overstates its part.")
        if not any(row.device_us for row in self.all_rows()):
            explanation.notes.append("`convscope explain SCRIPT` times a job on a GPU.")
        return explanation

    def _page(self) -> Page:
        explanation = self._explanation()
        opening = opening_of(explanation)
        caveats = [note for note in explanation.notes if note not in self.notes]
        opening.details = [*check_summary(self.convolutions), *opening.details, *caveats]
        basis = " ".join([self.heading(), *self._counts()])
        page = recording_page(self, basis, self.remarks() + self.notes)
        page.opening = opening
        return page

    def remarks(self) -> list[str]:
        """What the rows show, taken together."""
        rows = self.convolutions
        remarks = []
        if tuned := [row for row in rows if row.trials]:
            cost = show_duration(1e6 * sum(row.tuning_seconds for row in tuned))
            remarks.append(
                f"PyTorch's autotuner made {sum(len(row.trials) for row in tuned)} trials for "
                f"{len(tuned)} picks, which took {cost}."
            )
        if waiting := sum(bool(row.captured_calls) and not row.replayed_calls for row in rows):
            remarks.append(f"{waiting} of the rows were captured in a CUDA graph, with no replay.")
        if nearby := sum(bool(row.borrowed_from) for row in rows):
            remarks.append(f"{nearby:,} of the rows ran a pick that was tuned at another size.")
        reasons = Counter(row.reason for row in rows if row.reason)
        return remarks + [f"{count} of the rows: {reason}" for reason, count in reasons.items()]

    def _flat_rows(self) -> list[FlatRow]:
        flat = []
        rows: list[Convolution | Unshaped] = [*self.convolutions, *self.unshaped]
        for row, share in zip(rows, step_shares(self, rows), strict=True):
            figures: FlatRow = {}
            data = schema.to_data(row)
            if isinstance(row, Convolution):
                problem, data["trials"] = data.pop("problem"), len(row.trials)
                del data["fingerprints"]
                least = floor_in(self.environment, row.problem)
                figures = {"flops": flops(row.problem), "floor_us": least and least.time_us}
                if check := data["check"]:
                    data["check"] = check["verdict"]
                    data |= {f"check_{k}": check[k] for k in CHECK_COLUMNS}
            else:
                problem = {"pass": data.pop("passes")}
            data["kernels"] = [short_name(kernel.name) for kernel in row.kernels]
            times = {f"{kind}_us": round(us, 4) for kind, us in time_by_kind(row.kernels).items()}
            figures["step_share"] = share
            flat.append(
                {"layer": row.layer, **problem, **data, "basis": self.basis, **times, **figures}
            )
        return flat

    def _columns(self) -> Columns:
        checks = {f"check_{name}": kind for name, kind in CHECK_COLUMNS.items()}
        times = {f"{kind}_us": float for kind in KernelKind if kind != KernelKind.HELPER}
        figures = {"flops": int, "floor_us": float, "step_share": float}
        return (
            columns_of(Convolution, without=["fingerprints"])
            | {"trials": int, "basis": str}
            | checks
            | times
            | figures
        )


def recording_from_document(data: object, path: files.PathLike) -> Recording:
    recording = schema.from_document(Recording, "recording", data, path)
    recording._file = os.fspath(path)
    return recording
