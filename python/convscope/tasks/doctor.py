"""Doctor: whether this installation works, and what to do where it does not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import RemoteBench
from convscope.errors import Error
from convscope.native import build, extension, recipe, toolchain
from convscope.values import schema
from convscope.values.environment import cudnn_version_text
from convscope.values.problem import Problem
from convscope.values.problem_files import Job
from convscope.values.table import Result, Table
from convscope.values.words import Word

VARIABLES = {
    "TORCH_CUDNN_V8_API_DISABLED": "1 makes PyTorch use cuDNN's legacy API",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B": "1 makes benchmark=False use list B",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": "limits PyTorch's plan cache",
    "CUDNN_ERRATA_JSON_FILE": "blocks engines, and replaces PyTorch's 3-D rules",
    "CUDNN_CONV_WSCAP_DBG": "caps cuDNN's workspace, in MiB",
    "CUDNN_LOGLEVEL_DBG": "turns on cuDNN's log, which slows every call",
    "NVIDIA_TF32_OVERRIDE": "0 turns TF32 off, whatever torch's flags say",
    "CUDA_LAUNCH_BLOCKING": "1 makes launches wait, which spoils timings",
    "CUDA_MODULE_LOADING": "decides when kernels are loaded",
    "CUDA_VISIBLE_DEVICES": "selects GPUs",
}


class Health(Word):
    OK = "ok"
    INFO = "info"
    WARNING = "warning"
    PROBLEM = "problem"


@dataclass(frozen=True)
class Check:
    name: str
    status: Health
    finding: str
    remedy: str | None = None


@dataclass(repr=False)
class Diagnosis(Result):
    checks: list[Check]

    @property
    def healthy(self) -> bool:
        return all(check.status != Health.PROBLEM for check in self.checks)

    def to_dict(self) -> dict[str, Any]:
        return {"healthy": self.healthy, "checks": self._flat_rows()}

    def _flat_rows(self) -> list[dict[str, Any]]:
        return list(map(schema.to_data, self.checks))

    def _tables(self) -> list[Table]:
        rows = [[check.name, check.status, check.finding] for check in self.checks]
        remedies = [f"Remedy for {c.name}: {c.remedy}" for c in self.checks if c.remedy]
        return [Table("", ["check", "status", "finding"], rows, remedies)]


def _cudnn_copies() -> Iterator[Check]:
    loaded = toolchain.loaded_libraries("libcudnn")
    folders = {path.parent for path in loaded}
    remedy = "Take that folder out of LD_LIBRARY_PATH, so that torch loads the cuDNN it came with."
    if len(folders) > 1:
        yield Check(
            "cuDNN copies",
            Health.PROBLEM,
            f"Parts are loaded from {', '.join(map(str, sorted(folders)))}",
            remedy,
        )
        return
    on_path = [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    shipped = [
        path.resolve() for path in toolchain.nvidia_folders("lib") if any(path.glob("libcudnn.so*"))
    ]
    own = shipped[:1] or list(folders)
    others = [
        path for path in on_path if path.resolve() not in own and any(path.glob("libcudnn*.so*"))
    ]
    if others:
        yield Check(
            "cuDNN copies",
            Health.WARNING,
            f"LD_LIBRARY_PATH has a second copy in {others[0]}",
            remedy,
        )
    else:
        yield Check("cuDNN copies", Health.OK, "one")


def _settings() -> Iterator[Check]:
    import torch

    cudnn: Any = torch.backends.cudnn
    flags = {
        "enabled": cudnn.enabled,
        "benchmark": cudnn.benchmark,
        "benchmark_limit": cudnn.benchmark_limit,
        "deterministic": cudnn.deterministic,
        "conv.fp32_precision": cudnn.conv.fp32_precision,
    }
    listed = ", ".join(f"{name}={value}" for name, value in flags.items())
    yield Check("cudnn flags", Health.INFO, f"{listed} (as a script finds them)")
    for name, meaning in VARIABLES.items():
        if name in os.environ:
            yield Check("variable", Health.INFO, f"{name}={os.environ[name]}: {meaning}")
    if unset := [name for name in VARIABLES if name not in os.environ]:
        yield Check("not set", Health.INFO, ", ".join(unset))


def _extension(device: object) -> Iterator[Check]:
    try:
        extension.attach()
    except Error as error:
        remedy = (
            "Install what is named here (g++ 11 or later, Python's headers, ninja), and try again."
        )
        yield Check("extension", Health.PROBLEM, str(error), remedy)
        return
    yield Check("extension", Health.OK, str(build.built(recipe.EXTENSION)))
    if failure := extension.module.attach_tap():
        remedy = "Use a torch wheel that links cuDNN dynamically. Until then picks show as unknown."
        yield Check("tap", Health.WARNING, failure, remedy)
    else:
        yield Check("tap", Health.OK, "attached to libtorch_cuda.so")
    for doubt in extension.module.policy_doubts():
        yield Check("errata", Health.WARNING, doubt)
    yield _real_convolution(device)


def _real_convolution(device: object) -> Check:
    import torch

    if not torch.cuda.is_available():
        remedy = (
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES. With no GPU, use --gpu h200 to predict."
        )
        return Check("GPU", Health.WARNING, "none found, so nothing runs on cuDNN here", remedy)
    try:
        with client.borrow(device) as worker:
            problem = Problem((8, 32, 16, 16), (32, 32, 3, 3))
            row = RemoteBench(worker, Job(problem)).observe(benchmark=False, limit=10, timed=False)
    except (Error, Failed) as error:
        remedy = (
            "Check that the driver is new enough for this torch, and that the GPU has free memory."
        )
        return Check("GPU", Health.PROBLEM, f"a test convolution failed: {error}", remedy)
    seen = f"{worker.environment.gpu} ran a test convolution on {row.backend}: {row.algorithm}"
    if row.backend.startswith("cudnn"):
        return Check("GPU", Health.OK, seen)
    return Check("GPU", Health.PROBLEM, seen, "Reinstall torch from a build with cuDNN.")


def diagnose(device: object = None) -> Diagnosis:
    client.device_index(device)  # a bad one is the user's error, and no finding
    try:
        chain = toolchain.toolchain()
    except Error as error:
        return Diagnosis(
            [
                Check(
                    "torch",
                    Health.PROBLEM,
                    str(error),
                    "Install a CUDA build of torch, 2.11 or later.",
                )
            ]
        )
    checks = [
        Check(
            "torch", Health.OK, f"{chain.torch_version}, built with cuDNN, in {chain.torch_folder}"
        )
    ]
    checks.append(
        Check(
            "cuDNN",
            Health.OK,
            f"{cudnn_version_text(chain.cudnn_version)}, {chain.libraries['cudnn']}",
        )
    )
    checks += [
        Check(name, Health.INFO, str(chain.libraries[name]))
        for name in ("cudart", "cublasLt", "nvrtc")
    ]
    return Diagnosis([*checks, *_cudnn_copies(), *_extension(device), *_settings()])
