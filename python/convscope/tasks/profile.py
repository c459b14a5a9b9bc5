"""The command line that runs the standalone C++ program, alone or under one of NVIDIA's tools."""

from __future__ import annotations

import json
import os
import shlex
import shutil

from convscope.bench import client
from convscope.errors import Error, InputError
from convscope.native import build, recipe
from convscope.tasks import candidates as listing
from convscope.values import ids
from convscope.values.problem import Problem, as_text_fields
from convscope.values.table import to_csv

TOOL_OPTIONS = {
    # Profiling starts at cudaProfilerStart, and the GPU's clocks are left as they are.
    "ncu": ["--profile-from-start", "off", "--clock-control", "none", "--nvtx"],
    "compute-sanitizer": ["--error-exitcode", "1"],
}


def _tool(name: str) -> str:
    folders = [os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")]
    path = shutil.which(name) or shutil.which(name, path=os.pathsep.join(folders))
    if not path:
        raise Error(f"{name} is not on PATH, nor in {folders[0]}. It comes with the CUDA toolkit.")
    return path


def profile_command(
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
    """Builds the program if need be."""
    index = client.device_index(device)
    if index == client.CPU:
        raise InputError("The standalone program runs on a GPU only.")
    arguments = ["--iterations", str(iterations), "--device", str(index)]
    for name, text in as_text_fields(listing.as_problem(problem)).items():
        arguments += [f"--{name.replace('_', '-')}", text]
    if algorithm is not None:
        selector = "all" if algorithm.lower() == "all" else ids.Selector.parse(algorithm)
        if selector == ids.NATIVE or selector.startswith("route:"):
            raise InputError(f"{selector} needs torch, which the program lacks. Try --kernels.")
        arguments += ["--algorithm", selector]
    arguments += ["--cold"] * cold + ["--json"] * as_json + ["--no-timing"] * bool(tool)
    try:
        extra = shlex.split(tool_arguments)
    except ValueError as error:
        raise InputError(f"Cannot read the tool's arguments: {error}.") from None
    wrapper = [_tool(tool), *TOOL_OPTIONS[tool], *extra] if tool else []
    return [*wrapper, str(build.built(recipe.PROGRAM)), *arguments]


def as_csv(program_json: str) -> str:
    data = json.loads(program_json)
    problem = Problem.from_dict(data["problem"]).to_dict()
    timings = [candidate.pop("timing") or {} for candidate in data["candidates"]]
    return to_csv([problem | c | t for c, t in zip(data["candidates"], timings, strict=True)])
