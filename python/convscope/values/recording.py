"""What a program really ran."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from convscope.values import files, saving, schema
from convscope.values.check import Check
from convscope.values.descriptions import describe
from convscope.values.environment import Environment
from convscope.values.ids import AlgorithmId
from convscope.values.kernels import Kernel, short_name, time_by_kind
from convscope.values.problem import (
    Problem,
    canonical,
    describe_shape,
)
from convscope.values.startup import Startup
from convscope.values.table import Result, Table
from convscope.values.traces.stream import is_trace
from convscope.values.units import plural, show_duration
from convscope.values.words import Basis, Chosen, KernelKind

if TYPE_CHECKING:
    from convscope.values.device_time import RowTime


@dataclass(frozen=True)
class Trial:
    """One run by PyTorch's autotuner.

    algorithm: the id of what it tried.
    workspace: bytes of scratch memory.
    pytorch_us: PyTorch's own time, from a single launch.
    failed: cuDNN refused to run it.
    """

    algorithm: str
    workspace: int | None = None
    pytorch_us: float | None = None
    failed: bool = False


@dataclass(frozen=True)
class Step:
    """One typical step of the job, as measured.

    wall_us: from its start to the next one's.
    busy_us: how long the GPU ran anything. Kernels that overlap count once.
    convolution_us: how long it ran the convolutions' kernels, counted likewise.
    startup: if sizes vary, the Startup steps that met a new one. The times above are then means.
    """

    wall_us: float
    busy_us: float
    convolution_us: float
    startup: Startup | None = None

    def __str__(self) -> str:
        def part(time_us: float) -> str:
            share = f" ({time_us / self.wall_us:.0%})" if self.wall_us else ""
            return show_duration(time_us) + share

        return (
            f"A typical step took {show_duration(self.wall_us)}: GPU busy {part(self.busy_us)}, "
            f"convolutions {part(self.convolution_us)}."
        ) + (f" {self.startup}" if self.startup else "")


@dataclass(frozen=True)
class Convolution:
    """All the calls of one layer, problem and algorithm.

    layer: the module's name; "" for the model itself, and None if unknown.
    problem: the pass, with its shapes and settings.
    backend: who ran it: cudnn, cudnn_legacy, route, native, or the name of PyTorch's own kernel.
    algorithm: its id, or None if it has none or is unknown.
    calls: how often it ran.
    chosen: who chose the algorithm, and how.
    reason: why the algorithm is unknown, or why a rule was not kept.
    notes: cuDNN's notes on the algorithm, such as tensor_core.
    workspace: bytes of scratch memory.
    device: such as cuda:0 or cpu.
    model: the outermost module's class, where no model was given.
    compiled: it was called by compiled or scripted code.
    copied: the tensors that first had to be copied into the layout.
    first_step: the step in which it first ran, from 1.
    benchmark_calls: the calls made with cudnn.benchmark on.
    captured_calls: the calls captured into a CUDA graph.
    tuning_seconds, trials: what PyTorch's autotuner spent on it, and each Trial.
    planning_seconds: the host's time in building plans for it, where the heuristic chose.
    cudnn_enabled, depthwise_kernel: these settings of torch.backends.cudnn, at these calls.
    description: the algorithm in words. Left empty, it is derived from the other fields.
    device_us: the mean GPU time of one call, with bias and layout changes, or None if not timed.
    kernels: each Kernel that a call launched, if timed. Their times add up to `device_us`.
    check: the Check of its real results, or None if they were not checked.
    unchecked: why a check that was asked for could not be made, of one call or of all.
    borrowed_from: for a nearby pick, the input's shape that it was tuned at. Otherwise empty.
    """

    layer: str | None
    problem: Problem
    backend: str
    algorithm: AlgorithmId | None
    calls: int
    chosen: Chosen | None = None
    reason: str | None = None
    notes: tuple[str, ...] = ()
    workspace: int | None = None
    device: str | None = None
    model: str | None = None
    compiled: bool = False
    copied: tuple[str, ...] = ()
    first_step: int = 1
    benchmark_calls: int = 0
    captured_calls: int = 0
    tuning_seconds: float = 0.0
    trials: tuple[Trial, ...] = ()
    cudnn_enabled: bool = True
    depthwise_kernel: str = "auto"
    description: str = ""
    device_us: float | None = None
    kernels: tuple[Kernel, ...] = ()
    planning_seconds: float = 0.0
    check: Check | None = None
    unchecked: str | None = None
    borrowed_from: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.algorithm is not None:
            object.__setattr__(self, "algorithm", AlgorithmId(self.algorithm))
        if self.chosen is not None:
            object.__setattr__(self, "chosen", Chosen(self.chosen))
        if not self.description:
            words = describe(self.algorithm, self.backend, self.notes, self.kernels)
            object.__setattr__(self, "description", words)

    @property
    def pass_(self) -> str:
        return self.problem.pass_

    @property
    def total_us(self) -> float | None:
        """The GPU time of all its calls."""
        return None if self.device_us is None else self.calls * self.device_us

    def with_time(self, time: RowTime) -> Convolution:
        """The same row, timed, and described anew from the kernels of a usual call."""
        words = describe(self.algorithm, self.backend, self.notes, time.usual_kernels)
        return replace(self, description=words, device_us=time.device_us, kernels=time.kernels)


@dataclass(frozen=True)
class Unshaped:
    """Calls in a trace that does not give their problem. Those that look alike make one row.

    passes: its pass; or both backward ones, where the kernels do not tell which of them ran.
    input, weight: their shapes, or empty.
    layer, backend, calls, description, device, device_us, kernels, compiled: as in a Convolution.
    """

    layer: str | None
    passes: tuple[str, ...]
    backend: str
    calls: int
    description: str
    device: str | None = None
    device_us: float | None = None
    kernels: tuple[Kernel, ...] = ()
    input: tuple[int, ...] = ()
    weight: tuple[int, ...] = ()
    compiled: bool = False

    @property
    def pass_(self) -> str:
        return self.passes[0] if len(self.passes) == 1 else "backward"

    @property
    def total_us(self) -> float | None:
        return None if self.device_us is None else self.calls * self.device_us


@dataclass(repr=False)
class Recording(Result):
    """What a program ran. Iterating and indexing give its rows.

    environment: the GPU, and the versions of cuDNN and torch.
    basis: observed, or predicted.
    steps: how many steps it covers.
    notes: what could not be seen, and why.
    convolutions: a Convolution for each layer, problem and algorithm, in the order first seen.
    step: the times of one typical Step, or None if not timed.
    unshaped: from a trace without shapes, the Unshaped calls, which have no problem and so no row.
    """

    environment: Environment = field(default_factory=Environment)
    basis: Basis = Basis.OBSERVED
    steps: int = 0
    notes: list[str] = field(default_factory=list)
    convolutions: list[Convolution] = field(default_factory=list)
    step: Step | None = None
    unshaped: list[Unshaped] = field(default_factory=list)

    @classmethod
    def load(cls, path: files.PathLike) -> Recording:
        """Opens a saved recording, or a torch.profiler trace."""
        if is_trace(path):
            from convscope.values.traces.reader import read_trace  # which builds on this module

            return read_trace(path)
        return schema.from_document(Recording, "recording", files.read_json(path), path)

    def save(self, path: files.PathLike) -> None:
        """As a page for .html, as CSV for .csv, and otherwise as JSON, which `load` opens."""
        saving.save(self, path, "recording")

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

    def all_rows(self) -> list[Convolution | Unshaped]:
        """The rows, with each layer's passes together, and then the unshaped ones."""
        return [*by_layer(self.convolutions), *self.unshaped]

    def heading(self) -> str:
        where = "Predicted, not observed, for" if self.basis == Basis.PREDICTED else "Observed on"
        return f"{where} {self.environment}."

    def summary(self) -> list[str]:
        """The recording in a few sentences: its size, its step, its time and its checks."""
        from convscope.values.check_text import check_summary  # which builds on this module

        rows, lines = self.all_rows(), []
        if rows:
            layers = {layer_label(row, with_model=True) for row in rows if row.layer is not None}
            lines.append(
                plural(sum(row.calls for row in rows), "call")
                + ("" if self.unshaped else f" of {plural(len(self.problems()), 'problem')}")
                + (f" in {plural(len(layers), 'layer')}" if layers else "")
                + (f", over {plural(self.steps, 'step')}." if self.steps else ".")
            )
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
        from convscope.values.recording_table import main_table  # which builds on this module

        return [main_table(self)]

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
        if any(row.compiled for row in rows):
            remarks.append("Compiled and scripted code has no layer names.")
        if any(row.captured_calls for row in rows):
            remarks.append("Some calls were captured in a CUDA graph. Its replays cannot be seen.")
        if borrowed := sum(bool(row.borrowed_from) for row in rows):
            remarks.append(f"{borrowed:,} of the rows ran a pick that was tuned at another size.")
        reasons = Counter(row.reason for row in rows if row.reason)
        return remarks + [f"{count} of the rows: {reason}" for reason, count in reasons.items()]

    def _flat_rows(self) -> list[dict[str, Any]]:
        flat = []
        rows: list[Convolution | Unshaped] = [*self.convolutions, *self.unshaped]
        for row in rows:
            data = schema.to_data(row)
            if isinstance(row, Convolution):
                problem, data["trials"] = data.pop("problem"), len(row.trials)
                if check := data["check"]:
                    data["check"] = check["verdict"]
                    data |= {f"check_{k}": check[k] for k in ("step", "count", "error", "detail")}
            else:
                problem = {"pass": data.pop("passes")}
            data["kernels"] = [short_name(kernel.name) for kernel in row.kernels]
            times = {f"{kind}_us": round(us, 4) for kind, us in time_by_kind(row.kernels).items()}
            flat.append({"layer": row.layer, **problem, **data, "basis": self.basis, **times})
        return flat


def by_layer(rows: list[Convolution]) -> list[Convolution]:
    """Each layer's passes together, layers in the order first seen."""
    groups: dict[object, list[Convolution]] = {}
    for row in rows:
        site = (row.model, row.layer, row.problem.input, row.problem.weight, row.problem.stride)
        groups.setdefault(site, []).append(row)
    return [row for group in groups.values() for row in group]


def layer_label(row: Convolution | Unshaped, with_model: bool = False) -> str:
    if row.layer is None:
        return "(compiled)" if row.compiled else "-"
    if with_model and isinstance(row, Convolution) and row.model:
        return f"{row.model}.{row.layer}".rstrip(".")
    return row.layer or "(model)"


def shape_label(row: Convolution | Unshaped) -> str:
    if isinstance(row, Convolution):
        return describe_shape(row.problem)
    return ", weight ".join("x".join(map(str, s)) for s in (row.input, row.weight) if s) or "-"


def chosen_by_convscope(row: Convolution) -> bool:
    if row.chosen == Chosen.UNSEEN:  # what skips cuDNN is left to PyTorch
        return row.backend.startswith("cudnn")
    return row.chosen in (Chosen.FORCED, Chosen.BAN, Chosen.PICK, Chosen.NEARBY)


def may_use_mkldnn(row: Convolution) -> bool:
    """False where the job ran one of PyTorch's own CPU kernels, as it does with oneDNN off."""
    return row.device != "cpu" or not row.backend.startswith("slow")


def check_label(row: Convolution | Unshaped) -> str:
    return str(row.check) if isinstance(row, Convolution) and row.check else "-"


def algorithm_label(row: Convolution) -> str:
    if row.backend in ("cudnn", "cudnn_legacy", "route", "native"):
        return row.algorithm or "unknown"
    return f"{'cpu' if row.device == 'cpu' else 'native'}: {row.backend}"


def described_algorithm(row: Convolution | Unshaped) -> str:
    """The id, for forcing, and the words beside it."""
    if isinstance(row, Unshaped) or (row.kernels and not row.algorithm):
        return row.description
    return f"{algorithm_label(row)} ({row.description})"
