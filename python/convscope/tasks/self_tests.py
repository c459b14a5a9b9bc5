"""Small convolutions that show convscope to work on this very device. `doctor` runs this program.

Each sets convscope against something that owes it nothing: torch.profiler's kernel names, or
PyTorch's own float64 convolution on the CPU. On the CPU, operators stand in for kernels.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from convscope.bench import measures
from convscope.bench.protocol import CheckReply, Listing, decode
from convscope.blocks.recorder import record
from convscope.blocks.rules import force
from convscope.native import extension
from convscope.results.diagnosis import REPORT_IT, SELF_TESTS, Health, Probe
from convscope.values import schema
from convscope.values.ids import NATIVE
from convscope.values.problem import PASSES, Problem
from convscope.values.routes import Trait, routes_with

if TYPE_CHECKING:
    from convscope.native import _C

PLAIN = Problem((8, 32, 28, 28), (32, 32, 3, 3), padding=1)
AUTOTUNED = PLAIN.replace(dtype="float16", layout="channels_last")
DEPTHWISE = Problem((4, 24, 17, 19), (24, 1, 5, 3), groups=24, layout="channels_last")
OWN_KERNEL = routes_with(Trait.FIRST)[0].id
# Relative L2 errors. PyTorch's own picks reach 8e-4 with TF32, and a wrong result is near 1.
TF32_TOLERANCE, FLOAT32_TOLERANCE = 1e-2, 1e-4
MOST_RIVALS_TRIED = 12
WRAPPERS = ("aten::convolution", "aten::_convolution", "aten::convolution_backward")


class Disproved(Exception):
    pass


class Unproved(Exception):
    """Nothing was found wrong, but the self-test could not be made."""


class Layer:
    """A problem with tensors, run through PyTorch as a user's layer would be."""

    def __init__(self, problem: Problem, device: int) -> None:
        self.problem = problem
        generator = torch.Generator().manual_seed(0)
        last = problem.layout == "channels_last"
        self.tensors = [
            torch.randn(shape, generator=generator)
            .to("cpu" if device < 0 else f"cuda:{device}", getattr(torch, problem.dtype))
            .to(memory_format=torch.channels_last if last else torch.contiguous_format)
            for shape in (problem.input, problem.weight, problem.output)
        ]

    def forward(self) -> list[torch.Tensor]:
        return [measures.convolve(self.problem, *self.tensors[:2])]

    def step(self, tensors: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """The result of each pass."""
        x, w, grad = tensors or self.tensors
        leaves = [x.detach().requires_grad_(), w.detach().requires_grad_()]
        output = measures.convolve(self.problem, *leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, grad)]

    def error_of(self, algorithm: str, results: list[torch.Tensor], tolerance: float) -> float:
        truths = self.step([tensor.cpu().double().contiguous() for tensor in self.tensors])
        errors = []
        for pass_, result, truth in zip(PASSES, results, truths, strict=False):
            errors.append(float((result.cpu().double() - truth).norm() / truth.norm()))
            if not errors[-1] < tolerance:
                raise Disproved(f"{algorithm} is off by {errors[-1]:.1e} in {pass_}")
        return max(errors)


def _bench(problem: Problem, device: int) -> _C.Bench:
    return extension.module.Bench(extension.native_problem(problem), device)


def _profiled(work: Callable[[], object], device: int) -> list[str]:
    """Without copies and fills, which are PyTorch's own doing."""
    if device >= 0:
        names = [name for name, _ in measures.device_events(work)]
        return [
            n for n in names if "at::native" not in n and not n.startswith(("Memset", "Memcpy"))
        ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        work()
    names = [event.name for event in profiler.events() if event.name.startswith("aten::")]
    return [n for n in names if ("conv" in n or n.endswith("mm")) and n not in WRAPPERS]


def _launched(work: Callable[[], object], device: int) -> list[str]:
    work()  # a first run also searches, and fills its tensors
    if device >= 0:
        torch.cuda.synchronize()
    return sorted(_profiled(work, device))


def _same_kernels(
    through_pytorch: Callable[[], object], directly: Callable[[], object], what: str, device: int
) -> int:
    """Returns how many there are."""
    for _ in range(measures.PROFILE_ATTEMPTS):  # the profiler sometimes drops events
        theirs, ours = _launched(through_pytorch, device), _launched(directly, device)
        if theirs and theirs == ours:
            return len(ours)
    if not theirs and not ours:
        raise Unproved("torch.profiler saw no kernels")
    raise Disproved(f"{what} launches {ours}, but PyTorch's call launched {theirs}")


def _run_each(benches: list[tuple[_C.Bench, str]]) -> None:
    for bench, algorithm in benches:
        bench.run(algorithm, 1)


def recording(device: int) -> str:
    cases = [(PLAIN, False), (AUTOTUNED, True)] if device >= 0 else [(PLAIN, False)]
    picks: list[str] = []
    kernels = 0
    for problem, benchmark in cases:
        layer = Layer(problem, device)
        torch.backends.cudnn.benchmark = benchmark
        try:
            with record() as recorded:
                layer.step()
        finally:
            torch.backends.cudnn.benchmark = False
        if sorted(row.problem.pass_ for row in recorded) != sorted(PASSES):
            raise Disproved(f"one call of each pass was recorded as {len(recorded)} rows")
        benches: list[tuple[_C.Bench, str]] = []
        for row in recorded:
            algorithm = row.algorithm or (None if row.backend.startswith("cudnn") else NATIVE)
            if algorithm is None:
                raise Disproved(f"the pick for {row.problem} is unknown: {row.reason}")
            benches.append((_bench(row.problem, device), algorithm))
        ids = [algorithm for _, algorithm in benches]
        directly = functools.partial(_run_each, benches)
        kernels += _same_kernels(layer.step, directly, f"the recorded {', '.join(ids)}", device)
        picks += ids
    return f"the recorded {', '.join(picks)} launch the kernels that PyTorch does: {kernels} in all"


def _rivals(bench: _C.Bench, device: int) -> Sequence[str]:
    """cuDNN's candidates, or on the CPU the routes."""
    listing = decode(bench.candidates(legacy=False, route_engines=int(device < 0)), Listing)
    quick = [c.id for c in listing.candidates if c.allowed and "runtime_compiled" not in c.notes]
    return quick[:MOST_RIVALS_TRIED]


def forcing(device: int) -> str:
    layer, bench = Layer(PLAIN, device), _bench(PLAIN, device)
    stock = _launched(layer.forward, device)
    for rival in _rivals(bench, device):
        directly = functools.partial(bench.run, rival, 1)
        with contextlib.suppress(extension.module.Refused):
            if _launched(directly, device) not in (stock, []):
                break
    else:
        raise Unproved("torch.profiler told no other algorithm from PyTorch's pick")
    with force(rival, passes="forward", check=False):
        _same_kernels(layer.forward, directly, f"the forced {rival}", device)
        results = layer.forward()
    error = layer.error_of(rival, results, TF32_TOLERANCE)
    return f"{rival} launches its kernels in place of PyTorch's pick, and is off by {error:.0e}"


def own_kernels(device: int) -> str:
    layer = Layer(DEPTHWISE, device)
    with record() as recorded, force(OWN_KERNEL, check=False):
        results = layer.step()
    if (ran := [row.algorithm for row in recorded]) != [OWN_KERNEL] * len(PASSES):
        raise Disproved(f"{OWN_KERNEL} was asked for, but {ran} ran")
    error = layer.error_of(OWN_KERNEL, results, FLOAT32_TOLERANCE)
    # The result check has kernels of its own, and must agree with what was just shown.
    if fault := decode(_bench(DEPTHWISE, device).check(OWN_KERNEL), CheckReply).fault:
        raise Disproved(f"the result check rejects {OWN_KERNEL}, which is right: {fault}")
    how = "run on the CPU"
    if device >= 0:
        how = "compiled for compute capability {}.{}".format(*torch.cuda.get_device_capability())
    return f"{OWN_KERNEL}, {how}, is off by {error:.0e} in its worst pass"


def prove(name: str, device: int) -> Probe:
    self_test = dict(zip(SELF_TESTS, (own_kernels, recording, forcing), strict=True))[name]
    try:
        if device >= 0:
            torch.cuda.set_device(device)
        extension.attach()
        return Probe(name, Health.OK, self_test(device))
    except Unproved as reason:
        remedy = "Close any other profiler, and check that this user may use CUPTI."
        return Probe(name, Health.WARNING, f"not proved: {reason}", remedy)
    except Disproved as reason:
        return Probe(name, Health.PROBLEM, str(reason), REPORT_IT)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return Probe(name, Health.PROBLEM, f"{type(error).__name__}: {first_line}", REPORT_IT)


def main() -> None:
    """Appends each result to a file as it comes, so that a crash loses none of them."""
    path, device, *names = sys.argv[1:]
    for name in names:
        line = json.dumps(schema.to_data(prove(name, int(device))))
        with open(path, "a") as results:
            print(line, file=results)
    os._exit(0)  # destroying plans at exit has crashed cuDNN


if __name__ == "__main__":
    main()
