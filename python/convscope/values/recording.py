"""What a program really ran."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from convscope.values import files, schema
from convscope.values.environment import Environment
from convscope.values.ids import AlgorithmId
from convscope.values.problem import SHORT, Problem, canonical, describe_setting, describe_shape
from convscope.values.table import Result, Table
from convscope.values.units import show_bytes, show_duration, show_us
from convscope.values.words import Basis, Chosen

SHAPE_KEY = "Shapes: input >output channels, k kernel, s stride, p padding, d dilation, g groups."


@dataclass(frozen=True)
class Trial:
    """One run by PyTorch's autotuner. The time is PyTorch's own, from a single launch."""

    algorithm: str
    workspace: int | None = None
    pytorch_us: float | None = None
    failed: bool = False


@dataclass(frozen=True)
class Convolution:
    """All the calls of one layer, problem and algorithm."""

    layer: str | None
    problem: Problem
    backend: str
    algorithm: AlgorithmId | None
    calls: int
    chosen: Chosen | None = None
    reason: str | None = None  # why the algorithm is unknown, or why a rule was not kept
    notes: tuple[str, ...] = ()
    workspace: int | None = None
    device: str | None = None
    model: str | None = None  # the outermost module's class, where no model was given
    compiled: bool = False
    copied: tuple[str, ...] = ()  # tensors that first had to be copied into the layout
    first_step: int = 1
    benchmark_calls: int = 0  # calls made with cudnn.benchmark on
    captured_calls: int = 0  # calls captured into a CUDA graph
    tuning_seconds: float = 0.0
    trials: tuple[Trial, ...] = ()
    cudnn_enabled: bool = True  # torch.backends.cudnn.enabled, at these calls
    depthwise_kernel: str = "auto"  # likewise

    def __post_init__(self) -> None:
        if self.algorithm is not None:
            object.__setattr__(self, "algorithm", AlgorithmId(self.algorithm))
        if self.chosen is not None:
            object.__setattr__(self, "chosen", Chosen(self.chosen))


@dataclass(repr=False)
class Recording(Result):
    """One row for each layer, problem and algorithm, in the order first seen."""

    environment: Environment = field(default_factory=Environment)
    basis: Basis = Basis.OBSERVED  # or predicted
    steps: int = 0
    notes: list[str] = field(default_factory=list)
    convolutions: list[Convolution] = field(default_factory=list)

    @classmethod
    def load(cls, path: files.PathLike) -> Recording:
        return schema.from_document(Recording, "recording", files.read_json(path), path)

    def save(self, path: files.PathLike) -> None:
        files.write_text(path, files.dump_json(self.to_dict()) + "\n")

    def to_dict(self) -> dict[str, Any]:
        return schema.to_document("recording", self)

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

    def _tables(self) -> list[Table]:
        rows = by_layer(self.convolutions)
        if not rows:
            return [Table("No convolutions were recorded.", [], [], self.notes)]
        usual = Counter(describe_setting(row.problem) for row in rows).most_common(1)[0][0]
        several_models = len({row.model for row in rows if row.layer is not None}) > 1
        cells, above = [], ["", ""]
        for row in rows:
            setting = describe_setting(row.problem)
            shape = describe_shape(row.problem) + (f" ({setting})" if setting != usual else "")
            site = [layer_label(row, several_models), shape]
            cells.append(
                [
                    *(["", ""] if site == above else site),
                    SHORT[row.problem.pass_],
                    algorithm_label(row),
                    row.chosen or "-",
                    show_bytes(row.workspace),
                    f"{row.calls:,}",
                ]
            )
            above = site
        where = "Predicted, not observed, for" if self.basis == Basis.PREDICTED else "Observed on"
        title = f"{where} {self.environment}. Convolutions are {usual} unless marked."
        columns = ["layer", "shape", "pass", "algorithm", "chosen", "scratch", "calls"]
        return [Table(title, columns, cells, [SHAPE_KEY, *self._remarks(), *self.notes])]

    def _remarks(self) -> list[str]:
        rows = self.convolutions
        remarks = []
        if tuned := [row for row in rows if row.trials]:
            cost = show_duration(1e6 * sum(row.tuning_seconds for row in tuned))
            remarks.append(
                f"PyTorch's autotuner made {sum(len(row.trials) for row in tuned)} trials for "
                f"{len(tuned)} picks, which took {cost}."
            )
        if any(row.compiled for row in rows):
            remarks.append("Compiled and scripted code has no layer names.")
        if any(row.captured_calls for row in rows):
            remarks.append("Some calls were captured in a CUDA graph. Its replays cannot be seen.")
        reasons = Counter(row.reason for row in rows if row.reason)
        return remarks + [f"{count} of the rows: {reason}" for reason, count in reasons.items()]

    def _flat_rows(self) -> list[dict[str, Any]]:
        rows = []
        for row in self.convolutions:
            data = schema.to_data(row)
            problem = data.pop("problem")
            data["trials"] = len(row.trials)
            rows.append({"layer": row.layer, **problem, **data, "basis": self.basis})
        return rows


def by_layer(rows: list[Convolution]) -> list[Convolution]:
    """Each layer's passes together, layers in the order first seen."""
    groups: dict[object, list[Convolution]] = {}
    for row in rows:
        site = (row.model, row.layer, row.problem.input, row.problem.weight, row.problem.stride)
        groups.setdefault(site, []).append(row)
    return [row for group in groups.values() for row in group]


def layer_label(row: Convolution, with_model: bool = False) -> str:
    if row.layer is None:
        return "(compiled)" if row.compiled else "-"
    if with_model and row.model:
        return f"{row.model}.{row.layer}".rstrip(".")
    return row.layer or "(model)"


def algorithm_label(row: Convolution) -> str:
    if row.backend in ("cudnn", "cudnn_legacy", "route", "native"):
        return row.algorithm or "unknown"
    return f"{'cpu' if row.device == 'cpu' else 'native'}: {row.backend}"


def trial_tables(recording: Recording) -> list[Table]:
    return [
        Table(
            f"{layer_label(row)}: {row.problem}; "
            f"tuning took {show_duration(1e6 * row.tuning_seconds)}",
            ["trial", "PyTorch's us", "scratch", ""],
            [
                [
                    trial.algorithm,
                    show_us(trial.pytorch_us),
                    show_bytes(trial.workspace),
                    "failed" if trial.failed else "picked" * (trial.algorithm == row.algorithm),
                ]
                for trial in row.trials
            ],
        )
        for row in recording
        if row.trials
    ]
