"""A saved trace as rows."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np

from convscope.errors import InputError, as_input_error
from convscope.rows.descriptions import describe
from convscope.rows.device_time import TimedCall, row_times, typical_step
from convscope.rows.kernel_names import sums_parts
from convscope.rows.kernels import RowTime
from convscope.rows.launches import DATA, FILTER, KernelLaunch, divide, pass_named_by
from convscope.rows.row import Convolution, Step, Unshaped
from convscope.traces.arguments import CudnnSettings, Signature
from convscope.traces.calls import Call, Site, find_calls, look_inside
from convscope.traces.losses import incomplete
from convscope.traces.steps import Steps, find_steps, step_times
from convscope.traces.stream import batches
from convscope.traces.timeline import NONE, Timeline, timeline_of
from convscope.values.environment import Environment
from convscope.values.files import PathLike
from convscope.values.problem import Problem
from convscope.values.units import plural
from convscope.values.words import FUSED, KernelKind

MOST_ROWS = 200_000
GPU_BACKENDS = ("cudnn", "miopen", "cuda_")
NO_ENGINE = "a trace does not say which of cuDNN's engines ran"
NO_TIME = RowTime(0, 0.0, (), ())
# Convolutions that are no ATen call: Inductor's own kernels, oneDNN's fused ones, quantized ones.
UNLISTED = ("triton_tem_fused_conv", "mkldnn::_convolution", "quantized::conv")


class TraceRows(NamedTuple):
    """Named as in a Recording."""

    environment: Environment
    steps: int
    notes: list[str]
    convolutions: list[Convolution]
    step: Step | None
    unshaped: list[Unshaped]


class RowKey(NamedTuple):
    """What the calls of one row have in common."""

    layer: str | None
    model: str | None
    compiled: bool
    backend: str
    device: str
    cudnn_enabled: bool
    pass_: str
    problem: Problem | None
    # Without a problem, these tell one convolution from another as far as can be.
    shapes: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    kernels: frozenset[str] = frozenset()


@dataclass
class Tally:
    place: int
    first_step: int
    calls: int = 0
    benchmark_calls: int = 0


class Rows:
    """Sorts calls into rows. They must come in order, as a backward call needs its forward."""

    def __init__(self, timeline: Timeline, steps: Steps, gpu: int, path: PathLike) -> None:
        self._timeline, self._steps, self._gpu, self._path = timeline, steps, gpu, path
        self._problem = functools.cache(Signature.problem)
        self._flags = CudnnSettings()
        self._forwards: dict[object, tuple[str, CudnnSettings]] = {}
        self._sites: dict[tuple[int, tuple[int, ...]], Site] = {}
        self.tallies: dict[RowKey, Tally] = {}
        self.troubles: Counter[str] = Counter()
        self.untimed: list[float] = []  # when each call began that lacks kernels

    def timed_calls(self, calls: list[Call]) -> Iterator[TimedCall]:
        partial = incomplete(self._timeline, calls)
        for call in calls:
            contents = look_inside(self._timeline, call.span)
            launches = [*contents.launches.values()]
            keys, flags = self._keys(call, contents.backend, launches)
            places = {}
            for key in keys:
                if (tally := self.tallies.get(key)) is None:
                    tally = Tally(len(self.tallies), self._steps.number_at(call.start))
                    self.tallies[key] = tally
                tally.calls += 1
                tally.benchmark_calls += flags.benchmark
                places[key.pass_] = tally.place
            if len(self.tallies) > MOST_ROWS:
                raise InputError(f"{self._path} holds more than the limit of {MOST_ROWS:,} rows.")
            if call.span in partial:
                launches = []
            if keys and keys[0].device.startswith("cuda") and not launches:
                self.untimed.append(call.start)
            self._count_troubles(call.signature, keys, launches)
            yield TimedCall(places, launches)

    def _count_troubles(
        self, signature: Signature, keys: list[RowKey], launches: list[KernelLaunch]
    ) -> None:
        if signature.lacks:
            self.troubles[signature.lacks] += 1
        if signature.lacks_strides:
            self.troubles["have no strides in this trace, and are taken to be contiguous"] += 1
        if not keys:
            self.troubles["gave only a bias gradient, and are not listed"] += 1
        elif keys[0].device != "cpu" and not launches:
            self.troubles[
                "lack kernels in the trace, so times come from the other calls and steps"
                if len(self._timeline.kernels.name)
                else "ran on a GPU, but are not timed. Add ProfilerActivity.CUDA to activities"
            ] += 1

    def _keys(
        self, call: Call, named: str | None, launches: list[KernelLaunch]
    ) -> tuple[list[RowKey], CudnnSettings]:
        signature, site = call.signature, call.site
        convolution = signature.geometry or (signature.input, signature.weight)
        if signature.backward:
            backend, flags = self._forwards.get(convolution, ("unknown", self._flags))
            if launches and (backend == "unknown" or not signature.geometry):
                backend = _backend_of_kernels(launches)
            site = self._sites.get((call.sequence, signature.weight), site)
        else:
            backend = named or _unnamed_backend(signature, launches)
            flags = self._flags = signature.flags or self._flags
            self._forwards[convolution] = backend, flags
            if site.layer is not None and call.sequence != NONE:
                self._sites[call.sequence, signature.weight] = site
        if launches or backend.startswith(GPU_BACKENDS):
            device = f"cuda:{launches[0].device if launches else self._gpu}"
        else:
            device = "mps" if backend == "mps" else "cpu"
        shared = (site.layer, site.model, site.compiled, backend, device, flags.cudnn_enabled)
        if signature.geometry:
            problems = [self._problem(signature, p, backend, flags) for p in signature.passes]
            return [RowKey(*shared, problem.pass_, problem) for problem in problems], flags
        shares = divide(launches, _passes_shown_by(launches) if signature.backward else ["forward"])
        return [
            RowKey(
                *shared, pass_, None, (signature.input, signature.weight), frozenset(_products(own))
            )
            for pass_, own in shares.items()
        ], flags


def _products(launches: list[KernelLaunch]) -> dict[str, str | None]:
    """The kernels of the convolution proper, each with its pass if that is known."""
    return {
        launch.name: launch.pass_ or pass_named_by(launch.name)
        for launch in launches
        if launch.kind == KernelKind.CONVOLUTION and not sums_parts(launch.name)
    }


def _passes_shown_by(launches: list[KernelLaunch]) -> list[str]:
    passes = set(_products(launches).values())
    known = sorted(filter(None, passes | {launch.pass_ for launch in launches}))
    return known if len(known) == 2 or len(known) == len(passes) == 1 else ["backward"]


def _unnamed_backend(signature: Signature, launches: list[KernelLaunch]) -> str:
    """PyTorch calls these backends directly, so no operator names them."""
    if signature.input[:1] == (0,):
        return "empty"
    transposed = signature.geometry and signature.geometry.transposed
    return "mkldnn_transpose" if transposed and not launches else "unknown"


def _backend_of_kernels(launches: list[KernelLaunch]) -> str:
    own = " ".join(name for name in _products(launches) if "at::native" in name)
    depthwise = [rank for rank in "23" if f"conv_depthwise{rank}d" in own]
    return f"cuda_depthwise{depthwise[0]}d" if depthwise else "native" if own else "cudnn"


def _row(key: RowKey, tally: Tally, time: RowTime) -> Convolution | Unshaped:
    if key.problem is None:
        return Unshaped(
            layer=key.layer,
            passes=(DATA, FILTER) if key.pass_ == "backward" else (key.pass_,),
            backend=key.backend,
            calls=tally.calls,
            description=describe(None, key.backend, (), time.usual_kernels),
            device=key.device,
            device_us=time.device_us if time.kernels else None,
            kernels=time.kernels,
            input=key.shapes[0],
            weight=key.shapes[1],
            compiled=key.compiled,
        )
    row = Convolution(
        key.layer,
        key.problem,
        key.backend,
        algorithm=None,
        calls=tally.calls,
        reason=NO_ENGINE if key.backend in ("cudnn", FUSED) else None,
        device=key.device,
        model=key.model,
        compiled=key.compiled,
        first_step=tally.first_step,
        benchmark_calls=tally.benchmark_calls,
        cudnn_enabled=key.cudnn_enabled,
    )
    return row.with_time(time) if time.kernels else row


def _gpus(timeline: Timeline, calls: list[Call]) -> list[int]:
    """Those that ran convolutions, or else anything, the busiest first."""
    kernels = timeline.kernels
    firsts = [call.kernels[0] for call in calls if call.kernels]
    used = np.unique(kernels.device[firsts] if firsts else kernels.device).tolist()
    durations = kernels.end - kernels.start
    return sorted(used, key=lambda device: -durations[kernels.device == device].sum())


def _environment(timeline: Timeline, gpus: list[int]) -> Environment:
    names = {device.id: device.name for device in timeline.trailer.devices}
    gpu = " + ".join(dict.fromkeys(names.get(index) or "an unnamed GPU" for index in sorted(gpus)))
    cuda = timeline.trailer.cuda_runtime_version
    return Environment(gpu or None, cuda=f"{cuda // 1000}.{cuda // 10 % 100}" if cuda else None)


def _notes(timeline: Timeline, gpus: list[int]) -> Iterator[str]:
    if len(timeline.kernels.name) and not any(n.startswith("aten::") for n in timeline.names):
        yield "The trace has no operators. Add ProfilerActivity.CPU, and record_shapes=True."
    if timeline.graph_launches:
        yield (
            f"Convolutions within {plural(timeline.graph_launches, 'replay')} of CUDA graphs "
            "cannot be seen, and count only as busy time."
        )
    if any(name.startswith(UNLISTED) for name in timeline.names):
        yield "Convolutions that were quantized, or fused by the compiler, are not listed."
    if len(gpus) > 1:
        yield f"{len(gpus)} GPUs took part. The step is that of the busiest, cuda:{gpus[0]}."


def read_trace(path: PathLike) -> TraceRows:
    with as_input_error(
        f"{path} has an event that cannot be read", msgspec.DecodeError, OverflowError
    ):
        timeline = timeline_of(batches(path))
    if not timeline.names and timeline.trailer.schema_version is None:
        raise InputError(
            f"{path} is not a trace by torch.profiler: it has no operators or kernels."
        )
    found = find_calls(timeline)
    calls = [call for call in found if not call.site.compiling]
    gpus, devices = _gpus(timeline, calls), timeline.kernels.device
    # With several GPUs the host's threads interleave, and one GPU's calls show the steps best.
    pacing = [c for c in calls if c.kernels and devices[c.kernels[0]] == gpus[0]] or calls
    steps = find_steps(timeline, pacing)
    rows = Rows(timeline, steps, gpus[0] if gpus else 0, path)
    times = row_times(rows.timed_calls(calls))
    made = [
        _row(key, tally, times.get(tally.place, NO_TIME)) for key, tally in rows.tallies.items()
    ]
    if len(calls) < len(found):
        rows.troubles["were made by the compiler, and are not listed"] = len(found) - len(calls)
    notes = [f"{count:,} of the calls {what}." for what, count in rows.troubles.items()]
    notes += [*_notes(timeline, gpus), *filter(None, [steps.note])]
    if any(tally.benchmark_calls for tally in rows.tallies.values()) and gpus:
        notes.append("cudnn.benchmark was on, so a shape's first call may hold the tuner's trials.")
    on_gpu = any(key.device.startswith("cuda") for key in rows.tallies)
    windows, convolving = steps.windows_without(rows.untimed), (k for c in calls for k in c.kernels)
    timed = step_times(timeline, windows, convolving, gpus[0]) if gpus else ()
    return TraceRows(
        _environment(timeline, gpus or ([0] if on_gpu else [])),
        len(steps.starts),
        notes,
        [row for row in made if isinstance(row, Convolution)],
        typical_step(filter(None, timed)),
        [row for row in made if isinstance(row, Unshaped)],
    )
