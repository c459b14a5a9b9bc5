"""Get: what cuDNN offers for a problem, on a real GPU or a described one. Nothing is run."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import Bench
from convscope.errors import Error, InputError
from convscope.native import extension
from convscope.native.errata import env_flag
from convscope.values import files, ids, schema
from convscope.values.candidates import Candidate, Candidates, Engine
from convscope.values.problem import Problem, is_depthwise

GPUS = Path(__file__).resolve().parents[1] / "gpus"
LISTING_SECONDS = 60.0

PREDICTION_NOTE = (
    "A prediction from cuDNN's heuristics with no GPU: a real one may list engines that are "
    "missing here, and the legacy list needs one."
)
POINTWISE_NOTE = (
    "Unreliable: for 1x1 filters the real pick is missing from this list about half the time."
)
DEPTHWISE_NOTE = (
    "PyTorch usually runs contiguous depthwise convolutions with its own kernel; some float16 "
    "shapes go to cuDNN."
)


def as_problem(problem: object) -> Problem:
    if not isinstance(problem, Problem):
        raise InputError(f"Expected a convscope.Problem, not {type(problem).__name__}.")
    if problem.input[0] == 0:
        raise InputError("The batch is empty, so PyTorch runs no algorithm at all.")
    return problem


def _why_pytorch_would_not(entry: dict[str, Any], backend: str) -> str | None:
    algorithm, lists = entry["id"], {name for name, _ in entry["ranks"]}
    if entry["exclusion"] or entry["refusal"]:
        return str(entry["exclusion"] or "cuDNN refuses it")
    if not ids.AlgorithmId(algorithm).is_cudnn:
        return None if algorithm == ids.NATIVE and backend != "cudnn" else "not PyTorch's route"
    if backend != "cudnn":
        return "it skips cuDNN here"
    legacy_mode = env_flag("TORCH_CUDNN_V8_API_DISABLED")
    if legacy_mode != ("legacy" in lists):
        return "it is in legacy mode" if legacy_mode else "legacy API"
    if lists == {"B"} and not env_flag("TORCH_CUDNN_USE_HEURISTIC_MODE_B"):
        return "only list B has it"
    return None


def _candidate(entry: dict[str, Any], backend: str) -> Candidate:
    reason = _why_pytorch_would_not(entry, backend)
    return Candidate(
        entry["id"],
        notes=tuple(entry["notes"]),
        ranks=dict(entry["ranks"]),
        workspace=entry["workspace"],
        eligible=reason is None,
        reason=reason,
        allowed=not entry["exclusion"],
        status="refused" if entry["refusal"] else "listed",
        detail=entry["refusal"],
    )


def heuristic_pick(listed: list[Candidate], backend: str) -> str | None:
    """The first eligible one, in the order in which benchmark=False tries them."""
    if backend != "cudnn":
        return ids.NATIVE
    first = "B" if env_flag("TORCH_CUDNN_USE_HEURISTIC_MODE_B") else "A"
    for name in (first, "fallback", "legacy"):
        if ranked := [c for c in listed if c.eligible and name in c.ranks]:
            return min(ranked, key=lambda c: c.ranks[name]).id
    return None


def list_on(bench: Bench, legacy: bool = True, route_engines: int = 0) -> Candidates:
    """Builds no plan, so engines have no workspace yet. Raises Failed."""
    reply = bench.call("candidates", legacy=legacy, route_engines=route_engines)
    backend = reply["backend"]
    listed = [_candidate(entry, backend) for entry in reply["candidates"]]
    notes = [f"cuDNN refuses this problem: {reply['refusal']}"] if reply["refusal"] else []
    if backend != "cudnn":
        notes.append(f"PyTorch does not use cuDNN for this problem. Its backend is {backend}.")
    pick = heuristic_pick(listed, backend)
    return Candidates(
        bench.worker.environment, bench.problem, "listed", backend, pick, True, notes, listed
    )


def _engines(entries: list[dict[str, Any]]) -> list[Engine]:
    return [schema.from_data(Engine, entry, "engine") for entry in entries]


def _list_with_plans(problem: Problem, engines: bool, device: object) -> Candidates:
    with client.borrow(device) as worker:
        bench = Bench(worker, problem, LISTING_SECONDS)
        try:
            result = list_on(bench, route_engines=1)
            if engines:
                result.engines = _engines(bench.call("engines"))
        except Failed as failure:
            raise Error(f"Cannot list {problem}: {failure.detail}") from None
        for candidate in result:
            if (
                candidate.status == "listed"
                and candidate.allowed
                and ids.AlgorithmId(candidate.id).is_cudnn
            ):
                try:
                    candidate.workspace = bench.call("build", selector=candidate.id)["workspace"]
                except Failed as failure:
                    candidate.status, candidate.detail = failure.status, failure.detail
                    candidate.eligible, candidate.reason = False, "cuDNN refuses it"
    result.predicted = heuristic_pick(result.candidates, result.backend or "")
    return result


def gpu_properties(gpu: files.PathLike) -> dict[str, Any]:
    """From the name of a GPU that ships with convscope, or from a saved properties file."""
    shipped = {path.stem: path for path in GPUS.glob("*.json")}
    path = shipped.get(str(gpu).strip().lower(), Path(gpu))
    if not path.exists():
        raise InputError(
            f"{str(gpu)!r} is neither a known GPU ({', '.join(sorted(shipped))}) nor a file. "
            "`convscope doctor --save-gpu FILE` saves the properties of another."
        )
    data = files.read_json(path)
    if (
        not isinstance(data, dict)
        or not isinstance(data.get("deviceName"), str)
        or type(data.get("deviceVer")) is not int
    ):
        raise InputError(f"{path} is not a GPU properties file: it needs deviceName and deviceVer.")
    sizes = ("deviceVer", "multiProcessorCount", "warpSize")
    if bad := [key for key in sizes if type(data.get(key)) is not int or not 0 < data[key] < 2**20]:
        raise InputError(f"{path} has no valid {bad[0]}.")
    return data


def _skips_cudnn(problem: Problem) -> bool:
    return is_depthwise(problem) and not problem.transposed and problem.layout == "contiguous"


def predict(problem: Problem, properties: dict[str, Any], engines: bool = False) -> Candidates:
    native = extension.load()
    backend = "cudnn"
    notes = [PREDICTION_NOTE]
    if _skips_cudnn(problem):
        backend = f"cuda_depthwise{max(len(problem.stride), 2)}d"
        notes.append(DEPTHWISE_NOTE)
    pointwise = math.prod(problem.weight[2:]) == 1 and backend == "cudnn"
    notes += [POINTWISE_NOTE] * pointwise
    try:
        reply = native.predicted_candidates(
            extension.native_problem(problem),
            json.dumps(properties),
            properties["deviceVer"] // 10,
            engines,
        )
    except native.Refused as refusal:
        if str(refusal).startswith(("device properties", "attribute")):
            raise InputError(f"cuDNN rejects these GPU properties: {refusal}") from None
        reply = {"candidates": [], "engines": None}
        notes.append(f"cuDNN refuses this problem: {refusal}")
    listed = [_candidate(entry, backend) for entry in reply["candidates"]]
    return Candidates(
        extension.environment(properties["deviceName"]),
        problem,
        "predicted",
        backend,
        heuristic_pick(listed, backend),
        not pointwise,
        notes,
        listed,
        reply["engines"] and _engines(reply["engines"]),
    )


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
        return predict(as_problem(problem), gpu_properties(gpu), engines)
    return _list_with_plans(as_problem(problem), engines, device)
