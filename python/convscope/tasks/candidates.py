"""Get: what cuDNN offers for a problem, on a real GPU or a described one. Nothing is run."""

from __future__ import annotations

import math

from convscope.bench import client
from convscope.bench.protocol import EngineOffer, Failed, Listing, decode
from convscope.bench.remote import RemoteBench
from convscope.errors import Error, InputError
from convscope.native import extension, no_driver
from convscope.results.candidates import Candidates
from convscope.results.problem_files import Job
from convscope.search.listing import CUDNN, as_candidates, as_engines, heuristic_pick
from convscope.tasks.gpu_properties import GpuProperties, read_properties
from convscope.values import files
from convscope.values.ids import Selector
from convscope.values.problem import Problem, runnable
from convscope.values.words import Basis, Status

LISTING_SECONDS = 60.0

PREDICTION_NOTE = (
    "A prediction from cuDNN's heuristics with no GPU: a real one may list engines that are "
    "missing here, and the legacy list needs one."
)
POINTWISE_NOTE = (
    "Unreliable: for 1x1 filters the real pick is missing from this list about half the time."
)


def _list_with_plans(problem: Problem, engines: bool, device: object) -> Candidates:
    with client.borrow(device) as worker:
        bench = RemoteBench(worker, Job(problem), LISTING_SECONDS)
        try:
            listing = bench.candidates(legacy=True, route_engines=1)
            result = as_candidates(listing, problem, worker.environment)
            if engines:
                result.engines = as_engines(bench.engines())
        except Failed as failure:
            raise Error(f"Cannot list {problem}: {failure.detail}") from None
        for candidate in result:
            if candidate.status == Status.LISTED and candidate.allowed and candidate.id.is_cudnn:
                try:
                    candidate.workspace = bench.build(selector=Selector(candidate.id)).workspace
                except Failed as failure:
                    candidate.status, candidate.detail = failure.status, failure.detail
                    candidate.eligible, candidate.reason = False, "cuDNN refuses it"
    result.predicted = heuristic_pick(
        listing, refused=[c.id for c in result if c.status != Status.LISTED]
    )
    return result


def predict(problem: Problem, gpu: GpuProperties, engines: bool = False) -> Candidates:
    no_driver.load_cudnn_engines()
    question = extension.native_problem(problem), gpu.text, gpu.architecture
    extension.warn_of(extension.module.policy_doubts())
    try:
        listing = decode(extension.module.predicted_candidates(*question), Listing)
        result = as_candidates(listing, problem, extension.environment(gpu.name))
        if engines and not listing.absence:
            offers = decode(extension.module.predicted_engines(*question), tuple[EngineOffer, ...])
            result.engines = as_engines(offers)
    except ValueError as error:
        raise InputError(f"cuDNN rejects these GPU properties: {error}") from None
    except extension.module.Refused as failure:
        raise Error(f"Cannot list {problem}: {failure}") from None
    result.basis = Basis.PREDICTED
    result.notes.insert(0, PREDICTION_NOTE)
    if math.prod(problem.weight[2:]) == 1 and listing.backend == CUDNN:
        result.reliable = False
        result.notes.append(POINTWISE_NOTE)
    return result


def candidates(
    problem: Problem,
    *,
    gpu: files.PathLike | None = None,
    engines: bool = False,
    device: object = None,
) -> Candidates:
    """Lists the algorithms for a problem without running them.

    With `gpu` ("h200", or a properties file) it needs no GPU, and the answer is a prediction.
    `engines` adds every engine with its knob ranges.
    """
    if gpu is not None:
        return predict(runnable(problem), read_properties(gpu), engines)
    return _list_with_plans(runnable(problem), engines, device)
