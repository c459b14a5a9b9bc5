"""Kernels: what an algorithm launches, by torch.profiler, against the GPU's measured ceilings."""

from __future__ import annotations

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import timing_bench
from convscope.errors import Error, InputError
from convscope.results.problem_files import Job
from convscope.rows.kernels import Kernel, KernelProfile, KernelProfiles, kernel_kind
from convscope.search.observing import observe
from convscope.search.search import Search
from convscope.tasks.find import find
from convscope.values.device import CPU
from convscope.values.ids import Selector
from convscope.values.problem import Problem, runnable

PATIENCE = 120.0


def kernels(problem: Problem, algorithm: str | None = None, device: object = None) -> KernelProfile:
    """With no algorithm, for the one that PyTorch is seen to pick with benchmark=False."""
    job = Job(runnable(problem))
    selector = None if algorithm is None else Selector.parse(algorithm)
    if client.device_index(device) == CPU:
        raise InputError("Kernels can be listed for a GPU only.")
    with client.borrow(device) as worker, timing_bench(worker, job, PATIENCE) as bench:
        search = Search(bench)
        if selector is None:
            choice = observe(search, benchmark=False)
            if choice.algorithm is None:
                raise Error(f"PyTorch's pick for {problem} is unknown: {choice.detail}")
            selector = Selector(choice.algorithm)
        candidate = search.measure(selector)
        if candidate.time_us is None:
            raise Error(f"{selector} cannot run {problem}: {candidate.detail}")
        try:
            found, peaks = bench.kernels(algorithm=candidate.id), bench.peaks()
        except Failed as failure:
            raise Error(f"Profiling {candidate.id} failed: {failure.detail}") from None
    return KernelProfile(
        environment=worker.environment,
        problem=problem,
        algorithm=candidate.id,
        time_us=candidate.time_us,
        kernels=[Kernel(k.name, kernel_kind(k.name), k.launches, k.time_us) for k in found],
        ceiling_tflops=peaks.tflops,
        ceiling_gbps=peaks.gbps,
        fault=candidate.detail,
    )


def kernel_profiles(problem: Problem, algorithm: str | None, device: object) -> KernelProfiles:
    """`all` stands for every candidate that runs, fastest first."""
    chosen: list[str | None] = [algorithm]
    if algorithm and algorithm.lower() == "all":
        chosen = [candidate.id for candidate in find(problem, device=device) if candidate.time_us]
    return KernelProfiles([kernels(problem, name, device) for name in chosen])
