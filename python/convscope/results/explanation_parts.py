"""What an explanation is made of."""

from __future__ import annotations

from dataclasses import dataclass, field

from convscope.results.coverage import Coverage
from convscope.results.step_test import StepTest
from convscope.rows.replaced import Replaced
from convscope.rows.row import Step
from convscope.values.environment import Environment
from convscope.values.words import Basis, Bound, KernelKind, Word

MINOR_SHARE = 0.1  # below this, even free convolutions would hardly be felt
# A job that keeps its GPU fed still leaves gaps between kernels, of up to about a tenth.
BUSY_SHARE = 0.8


class Limit(Word):
    """What a step waits for."""

    GPU = "gpu"
    HOST = "host"
    UNKNOWN = "unknown"  # the host, or other work on the GPU


@dataclass(frozen=True, kw_only=True)
class LayerGroup:
    """The layers that have one shape of filter, over all their passes.

    name, layers: their names folded into one, with * where they differ; and each in full.
    kind: the sort of layer, such as `depthwise Conv2d k5`. None where a trace has no shapes.
    shape, pass_, description, algorithm: of the problem that takes most of their time.
    share: of all convolutions' time, or of their arithmetic if nothing was timed.
    time_us: measured, in one step.
    floor_us, bound: the least that the GPU's limits allow, and which limit that is. Computed.
    """

    name: str
    layers: tuple[str, ...]
    kind: str | None
    shape: str
    pass_: str
    description: str
    algorithm: str | None
    share: float
    time_us: float | None
    floor_us: float | None
    bound: Bound | None


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """The host's time in autotuning or in planning, as observed.

    total_us: in the whole recording.
    each_step_us: in each of its later steps, if new shapes keep arriving.
    """

    total_us: float = 0.0
    each_step_us: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """A thing to try, or one that the step was measured to gain from.

    topic, summary: a word for it, such as tune or host; and what to do.
    basis: measured on the step; or predicted, and then only a thing to test.
    saving_us: of a step. If predicted, it is the most that the part in question could give.
    commands: those that test it, or that adopt it if it was measured.
    """

    topic: str
    summary: str
    basis: Basis = Basis.PREDICTED
    saving_us: float
    commands: tuple[str, ...] = ()


@dataclass(kw_only=True, repr=False)
class Explained:
    """The fields of an Explanation, which is all that printing it takes."""

    environment: Environment
    basis: Basis
    steps: int
    step: Step | None
    limit: Limit | None
    test: StepTest | None
    coverage: Coverage | None
    layers: list[LayerGroup]
    kinds: dict[KernelKind, float]
    autotuning: Preparation
    planning: Preparation
    suggestions: list[Suggestion]
    notes: list[str] = field(default_factory=list)
    replaced: list[Replaced] = field(default_factory=list)
