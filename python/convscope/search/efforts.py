"""How far a tune looks, and what it may choose from."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

from convscope.picks.provenance import Provenance


@dataclass(frozen=True)
class Effort:
    """A depth is a place in cuDNN's lists, counting only the engines that are allowed."""

    name: str
    full_depth: float = math.inf  # everything is tried this far down; further, each new engine once
    knob_depth: float = math.inf  # and this far, other knobs for the engines near the lead
    compiled_depth: float = math.inf  # for engines that cuDNN compiles, at about a second each
    thorough: bool = False  # the legacy API, the split routes, and each of a layer's many sizes too
    every_kind: bool = False  # cuDNN's best engine is sought even where a route is sure to win
    knob_engines: int = 0  # for this many leading engines, knob values that no list has


# Its depths cover the ten that PyTorch's autotuner tries.
NORMAL = Effort("normal", full_depth=12, knob_depth=24, compiled_depth=10)
HIGH = Effort("high", thorough=True, every_kind=True)
MAX = dataclasses.replace(HIGH, name="max", knob_engines=3)
EFFORTS = {effort.name: effort for effort in (NORMAL, HIGH, MAX)}  # least first


@dataclass(frozen=True)
class Options:
    effort: Effort = NORMAL
    max_workspace: int | None = None
    routes: bool = True
    allow_nan_spread: bool = False
    cuda_graphs: bool = False
    cudnn_off: bool = False
    batch_invariant: bool = False
    max_batch: int | None = None  # to test that for
    sizes_vary: bool = False  # the job has shown other sizes of this problem
    for_compiled: bool = False  # the search leans on that of the problem's eager form

    @property
    def times_every_size(self) -> bool:
        """A nearby pick cannot be checked in a graph's capture, nor known to be invariant."""
        return self.effort.thorough or self.cuda_graphs or self.batch_invariant

    @property
    def seeks_any_size(self) -> bool:
        """A job cannot tell beforehand what a route's temporary tensors will take."""
        nearby_ok = not self.cuda_graphs and not self.batch_invariant
        return self.sizes_vary and self.routes and nearby_ok and self.max_workspace is None

    def provenance(self, finished: bool = True, *, busy_gpu: bool = False) -> Provenance:
        return Provenance(
            effort=self.effort.name,
            cudnn_only=not self.routes,
            allow_nan_spread=self.allow_nan_spread,
            cuda_graphs=self.cuda_graphs,
            cudnn_off=self.cudnn_off,
            batch_invariant=self.batch_invariant,
            busy_gpu=busy_gpu,
            for_compiled=self.for_compiled,
            max_workspace=self.max_workspace,
            finished=finished,
        )

    def are_met_by(self, source: str | None) -> bool:
        """Whether such a pick was finished under these options, as thoroughly or more."""
        efforts = list(EFFORTS.values())
        enough = efforts[list(EFFORTS).index(self.effort.name) :]
        return Provenance.parse(source) in [
            dataclasses.replace(self, effort=effort, for_compiled=leaning).provenance()
            for effort in enough
            for leaning in {False, self.for_compiled}
        ]
