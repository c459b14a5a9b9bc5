"""Runs one algorithm in a process of its own, alone or under one of NVIDIA's tools."""

from __future__ import annotations

import contextlib
import difflib
import json
import os
import shlex
import shutil
import subprocess

from convscope.bench import client, own_python
from convscope.bench.turns import turn_on
from convscope.errors import Error, InputError, as_input_error
from convscope.native import build, extension, recipe
from convscope.progress import say
from convscope.results.problem_files import Job, Workload
from convscope.values.device import CPU
from convscope.values.environment import same_engines
from convscope.values.ids import NATIVE, AlgorithmId, Selector
from convscope.values.problem import Problem, as_text_fields, runnable
from convscope.values.table import to_csv

TOOL_OPTIONS = {
    # Profiling starts at cudaProfilerStart, and the GPU's clocks are left as they are.
    "ncu": ["--profile-from-start", "off", "--clock-control", "none", "--nvtx"],
    "compute-sanitizer": ["--error-exitcode", "1"],
}


def _tool(name: str) -> str:
    folder = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    path = shutil.which(name) or shutil.which(name, path=folder)
    if not path:
        raise Error(f"{name} is not on PATH, nor in {folder}. It comes with the CUDA toolkit.")
    return path


def command_for(
    problem: Problem,
    algorithm: str | None = None,
    *,
    tool: str | None = None,
    tool_arguments: str = "",
    iterations: int = 1,
    device: object = None,
    cold: bool = False,
    as_json: bool = False,
) -> list[str]:
    """Of the standalone program, built if need be; or of Python, for `native` and routes."""
    index = client.device_index(device)
    if algorithm is not None:
        algorithm = "all" if algorithm.lower() == "all" else Selector.parse(algorithm)
    with_torch = algorithm == NATIVE or bool(AlgorithmId(algorithm or "").route)
    if index == CPU and (tool or not with_torch):
        raise InputError(f"{tool or 'The standalone program'} runs on a GPU only.")
    arguments = ["--iterations", str(iterations), "--device", str(index)]
    if problem.bias and not with_torch:
        say("the program runs cuDNN's part alone, without the bias; --kernels shows that too")
        problem = problem.replace(bias=None)
    for name, text in as_text_fields(runnable(problem)).items():
        arguments += [f"--{name.replace('_', '-')}", text]
    if algorithm is not None:
        arguments += ["--algorithm", algorithm]
    switches = {"--cold": cold, "--json": as_json, "--no-timing": tool}
    switches["--no-memory-caching"] = with_torch and tool == "compute-sanitizer"
    arguments += [switch for switch, on in switches.items() if on]
    with as_input_error("Cannot read the tool's arguments", ValueError):
        extra = shlex.split(tool_arguments)
    wrapper = [_tool(tool), *TOOL_OPTIONS[tool], *extra] if tool else []
    binary = build.built(recipe.EXTENSION if with_torch else recipe.PROGRAM)  # not under the tool
    program = own_python.command("convscope.bench.profiled") if with_torch else [str(binary)]
    return [*wrapper, *program, *arguments]


def run_program(
    command: list[str], device: object, capture: bool
) -> subprocess.CompletedProcess[str]:
    import torch

    index = client.device_index(device)
    with contextlib.ExitStack() as stack:
        if 0 <= index < torch.cuda.device_count():  # or else the program says what is wrong
            stack.enter_context(turn_on(str(torch.cuda.get_device_properties(index).uuid)))
        try:
            return subprocess.run(command, stdout=subprocess.PIPE if capture else None, text=True)
        except (OSError, ValueError) as error:
            raise Error(f"Cannot run {command[0]}: {error}.") from None


def recorded_here(work: Workload, device: object) -> bool:
    """Whether the recording's engine numbers mean the same on this GPU."""
    import torch

    index = client.device_index(device)
    if not 0 <= index < torch.cuda.device_count():
        return False
    return same_engines(work.observed_on, extension.environment(torch.cuda.get_device_name(index)))


def problem_of_layer(work: Workload, layer: str | None) -> tuple[Problem, str | None]:
    """The heaviest of the layer's problems, or of all, and the algorithm that ran it there."""
    jobs = work.jobs
    if layer is not None:
        rows = [[row for row in job.rows if row.layer == layer] for job in jobs]
        jobs = [
            Job(j.problem, sum(r.calls for r in own), own)
            for j, own in zip(jobs, rows, strict=True)
            if own
        ]
    if not jobs:
        known = {row.layer for job in work.jobs for row in job.rows if row.layer}
        near = ", ".join(difflib.get_close_matches(layer or "", known, cutoff=0))
        hint = f"The nearest are: {near}." if near else "The file names no layers."
        raise InputError(f"There is no layer {layer!r} with such a pass. {hint}")
    job = max(jobs, key=Job.weight_us)
    return job.problem, next((name for name, _ in job.algorithms().most_common(1)), None)


def as_csv(program_json: str) -> str:
    data = json.loads(program_json)
    problem = Problem.from_dict(data["problem"]).to_dict()
    timings = [candidate.pop("timing") or {} for candidate in data["candidates"]]
    return to_csv([problem | c | t for c, t in zip(data["candidates"], timings, strict=True)])
