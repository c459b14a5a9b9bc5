"""Kernels: what an algorithm launches, by torch.profiler, against the GPU's measured ceilings."""

from __future__ import annotations

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import Bench
from convscope.errors import Error, InputError
from convscope.search.observing import observe
from convscope.search.search import Search
from convscope.tasks import candidates as listing
from convscope.tasks.find import find
from convscope.values import ids
from convscope.values.kernels import Kernel, KernelProfile, KernelProfiles, kernel_kind
from convscope.values.problem import Problem

PATIENCE = 120.0


def kernels(problem: Problem, algorithm: str | None = None, device: object = None) -> KernelProfile:
    """With no algorithm, for the one that PyTorch is seen to pick with benchmark=False."""
    selector = None if algorithm is None else ids.Selector.parse(algorithm)
    if client.device_index(device) == client.CPU:
        raise InputError("Kernels can be listed for a GPU only.")
    with client.borrow(device) as worker, worker.alone_on_device():
        bench = Bench(worker, listing.as_problem(problem), PATIENCE)
        search = Search(bench)
        if selector is None:
            choice = observe(search, benchmark=False)
            if (selector := choice.algorithm) is None:
                raise Error(f"PyTorch's pick for {problem} is unknown: {choice.detail}")
        candidate = search.measure(selector)
        if candidate.time_us is None:
            raise Error(f"{selector} cannot run {problem}: {candidate.detail}")
        try:
            found = bench.call("kernels", algorithm=candidate.id)
            ceilings = bench.call("ceilings", dtype=problem.dtype, allow_tf32=problem.allow_tf32)
        except Failed as failure:
            raise Error(f"Profiling {candidate.id} failed: {failure.detail}") from None
    return KernelProfile(
        worker.environment,
        problem,
        candidate.id,
        candidate.time_us,
        [Kernel(k["name"], kernel_kind(k["name"]), k["launches"], k["time_us"]) for k in found],
        ceilings["tflops"],
        ceilings["gbps"],
        candidate.detail,
    )


def kernel_profiles(problem: Problem, algorithm: str | None, device: object) -> KernelProfiles:
    """`all` stands for every candidate that runs, fastest first."""
    chosen: list[str | None] = [algorithm]
    if algorithm and algorithm.lower() == "all":
        chosen = [candidate.id for candidate in find(problem, device=device) if candidate.time_us]
    return KernelProfiles([kernels(problem, name, device) for name in chosen])
