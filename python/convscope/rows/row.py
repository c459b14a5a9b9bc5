"""The rows of a recording, its step, and their labels."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from convscope.rows.check import Check
from convscope.rows.descriptions import describe
from convscope.rows.fingerprints import FingerprintText
from convscope.rows.kernels import Kernel, RowTime
from convscope.rows.startup import Startup
from convscope.values.ids import AlgorithmId
from convscope.values.problem import (
    Problem,
    describe_shape,
)
from convscope.values.units import show_duration
from convscope.values.words import BY_A_RULE, FUSED, Chosen, Work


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
    others: the rest of `busy_us` by kind of Work, the largest first. Empty in older files.
    gpu_was_shared: other work was seen on the GPU, so these times are unsound.
    """

    wall_us: float
    busy_us: float
    convolution_us: float
    startup: Startup | None = None
    others: dict[Work, float] = field(default_factory=dict, compare=False)  # so that it hashes
    gpu_was_shared: bool = False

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
    backend: who ran it: cudnn, cudnn_legacy, cudnn_fused, route, native, or PyTorch's own kernel.
    algorithm: its id, or None if it has none or is unknown.
    calls: how often it ran, or else was captured.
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
    captured_calls: how often it was captured into a CUDA graph, which does not run it.
    replayed_calls: the calls that were replays of such a graph.
    tuning_seconds, trials: what PyTorch's autotuner spent on it, and each Trial.
    planning_seconds: the host's time in building plans for it, where the heuristic chose.
    cudnn_enabled, depthwise_kernel: these settings of torch.backends.cudnn, at these calls.
    description: the algorithm in words. Left empty, it is derived from the other fields.
    device_us: the mean GPU time of one call, with bias and layout changes, or None if not timed.
    kernels: each Kernel that a call launched, if timed. Their times add up to `device_us`.
    check: the Check of its real results, or None if they were not checked.
    unchecked: why a check that was asked for could not be made, of one call or of all.
    borrowed_from: for a nearby pick, the input's shape that it was tuned at. Otherwise empty.
    fingerprints: in a checked recording, those of its first calls, for `diff`.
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
    replayed_calls: int = 0
    fingerprints: tuple[FingerprintText, ...] = field(default=(), repr=False)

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
        return row.backend.startswith("cudnn") and row.backend != FUSED
    return row.chosen in BY_A_RULE


def pick_is_unknown(row: Convolution) -> bool:
    return row.backend.startswith("cudnn") and not row.algorithm


def may_use_mkldnn(row: Convolution) -> bool:
    """False where the job ran one of PyTorch's own CPU kernels, as it does with oneDNN off."""
    return row.device != "cpu" or not row.backend.startswith("slow")


def check_label(row: Convolution | Unshaped) -> str:
    return str(row.check) if isinstance(row, Convolution) and row.check else "-"


def algorithm_label(row: Convolution) -> str:
    if row.backend in ("cudnn", "cudnn_legacy", FUSED, "route", "native"):
        return row.algorithm or "unknown"
    return f"{'cpu' if row.device == 'cpu' else 'native'}: {row.backend}"


def described_algorithm(row: Convolution | Unshaped) -> str:
    """The id, for forcing, and the words beside it."""
    if isinstance(row, Unshaped) or (row.kernels and not row.algorithm):
        return row.description
    return f"{algorithm_label(row)} ({row.description})"
