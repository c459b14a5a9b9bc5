"""Doctor: whether this installation works, and what to do where it does not."""

from __future__ import annotations

import contextlib
import ctypes
import getpass
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from convscope.bench import client, own_python
from convscope.bench.protocol import Failed
from convscope.bench.remote import RemoteBench
from convscope.errors import Error
from convscope.native import build, extension, recipe, toolchain, versions
from convscope.results.diagnosis import REPORT_IT, SELF_TESTS, Diagnosis, Health, Probe
from convscope.results.problem_files import Job
from convscope.values.device import CPU
from convscope.values.environment import cudnn_version_text
from convscope.values.problem import Problem
from convscope.version import __version__

SELF_TESTER = own_python.command("convscope.tasks.self_tests")
SELF_TEST_SECONDS = 300.0  # importing torch from a cold network drive is slow
TOOL_SECONDS = 20.0

VARIABLES = {
    "TORCH_CUDNN_V8_API_DISABLED": "1 makes PyTorch use cuDNN's legacy API",
    "TORCH_CUDNN_USE_HEURISTIC_MODE_B": "1 makes benchmark=False use list B",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT": "limits PyTorch's plan cache",
    "CUDNN_ERRATA_JSON_FILE": "blocks engines, and replaces PyTorch's 3-D rules",
    "CUDNN_CONV_WSCAP_DBG": "caps cuDNN's workspace, in MiB",
    "CUDNN_LOGLEVEL_DBG": "turns on cuDNN's log, which slows every call",
    "NVIDIA_TF32_OVERRIDE": "0 turns TF32 off, whatever torch's flags say",
    "CUBLAS_WORKSPACE_CONFIG": "lets torch 2.9 and older multiply matrices under determinism",
    "CUDA_LAUNCH_BLOCKING": "1 makes launches wait, which spoils timings",
    "CUDA_MODULE_LOADING": "decides when kernels are loaded",
    "CUDA_VISIBLE_DEVICES": "selects GPUs",
}


def _cudnn_copies() -> Iterator[Probe]:
    loaded = toolchain.loaded_libraries("libcudnn")
    folders = {path.parent for path in loaded}
    remedy = "Take that folder out of LD_LIBRARY_PATH, so that torch loads the cuDNN it came with."
    if len(folders) > 1:
        yield Probe(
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
        yield Probe(
            "cuDNN copies",
            Health.WARNING,
            f"LD_LIBRARY_PATH has a second copy in {others[0]}",
            remedy,
        )
    else:
        yield Probe("cuDNN copies", Health.OK, "one")


def _settings() -> Iterator[Probe]:
    cudnn = versions.backends().cudnn
    flags = {
        "enabled": cudnn.enabled,
        "benchmark": cudnn.benchmark,
        "benchmark_limit": cudnn.benchmark_limit,
        "deterministic": cudnn.deterministic,
        "conv.fp32_precision": versions.conv_precision(),
    }
    listed = ", ".join(f"{name}={value}" for name, value in flags.items())
    yield Probe("cudnn flags", Health.INFO, f"{listed} (as a script finds them)")
    for name, meaning in VARIABLES.items():
        if name in os.environ:
            yield Probe("variable", Health.INFO, f"{name}={os.environ[name]}: {meaning}")
    if unset := [name for name in VARIABLES if name not in os.environ]:
        yield Probe("not set", Health.INFO, ", ".join(unset))


def _first_line_from(*command: str) -> str | None:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TOOL_SECONDS
        )
        if done.returncode == 0:
            return done.stdout.strip().partition("\n")[0]
    return None


def _system() -> Iterator[Probe]:
    system = f"{platform.system()} {platform.machine()}, {' '.join(platform.libc_ver())}"
    yield Probe(
        "convscope", Health.INFO, f"{__version__} on Python {platform.python_version()}, {system}"
    )
    compiler = None
    with contextlib.suppress(Error):
        compiler = _first_line_from(*toolchain.compiler(), "--version")
    yield Probe("compiler", Health.INFO, compiler or "none found")


def _driver(chain: toolchain.Toolchain) -> Probe:
    cuda = ctypes.c_int(0)
    ctypes.CDLL(str(chain.libraries["cudart"])).cudaDriverGetVersion(ctypes.byref(cuda))
    if not cuda.value:
        return Probe("driver", Health.INFO, "none found")
    release = _first_line_from("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    newest = f"{cuda.value // 1000}.{cuda.value % 1000 // 10}"
    return Probe("driver", Health.INFO, f"{release or 'unknown release'}, for CUDA up to {newest}")


def _libraries(chain: toolchain.Toolchain) -> Iterator[Probe]:
    import torch

    made_with = (
        f"CUDA {torch.version.cuda} and cuDNN {cudnn_version_text(chain.built_cudnn_version)}"
    )
    yield Probe(
        "torch",
        Health.OK,
        f"{chain.torch_version}, built with {made_with}, in {chain.torch_folder}",
    )
    yield Probe(
        "cuDNN", Health.OK, f"{cudnn_version_text(chain.cudnn_version)}, {chain.libraries['cudnn']}"
    )
    if chain.cudnn_version < toolchain.FIRST_CUDNN_THAT_PREDICTS:
        missing = "missing: this cuDNN cannot describe a GPU, so --gpu and --save-gpu do not work"
        yield Probe("prediction", Health.WARNING, missing, "Use cuDNN 9.8 or later.")
    for name in ("cudart", "cublasLt", "nvrtc"):
        yield Probe(name, Health.INFO, str(chain.libraries[name]))
    yield _driver(chain)


def _extension(device: int) -> Iterator[Probe]:
    import torch

    try:
        extension.attach()
    except Error as error:
        remedy = "Install what is named here, and try again."
        yield Probe("extension", Health.PROBLEM, str(error), remedy)
        return
    yield Probe("extension", Health.OK, str(build.built(recipe.EXTENSION)))
    if failure := extension.module.attach_listener():
        remedy = "Use a torch that links cuDNN dynamically. Until then picks show as unknown."
        yield Probe("listener", Health.WARNING, failure, remedy)
    else:
        yield Probe("listener", Health.OK, "attached to libtorch_cuda.so")
    for doubt in extension.module.policy_doubts():
        yield Probe("errata", Health.WARNING, doubt)
    if device != CPU and not torch.cuda.is_available():
        remedy = (
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES. With no GPU, use --gpu h200 to predict, "
            "and doctor --device cpu for the self-tests that need none."
        )
        yield Probe("GPU", Health.WARNING, "none found, so nothing runs on cuDNN here", remedy)
        return
    yield (worker := _worker(device))
    if worker.status != Health.PROBLEM:
        yield from _self_tests(device)


def _worker(device: int) -> Probe:
    try:
        with client.borrow("cpu" if device == CPU else device) as worker:
            problem = Problem((8, 32, 16, 16), (32, 32, 3, 3))
            row = RemoteBench(worker, Job(problem)).observe(benchmark=False, limit=10, timed=False)
    except (Error, Failed) as error:
        remedy = (
            "Check that the driver is new enough for this torch, and that the GPU has free memory."
        )
        return Probe("GPU", Health.PROBLEM, f"a test convolution failed: {error}", remedy)
    finally:
        client.stop_all()  # a GPU in exclusive-process mode takes one process at a time
    seen = f"{worker.environment.gpu} ran a test convolution on {row.backend}: {row.algorithm}"
    if device == CPU:
        return Probe("GPU", Health.INFO, "none was asked for, so the self-tests run on the CPU")
    if row.backend.startswith("cudnn"):
        return Probe("GPU", Health.OK, seen)
    return Probe("GPU", Health.PROBLEM, seen, "Reinstall torch from a build with cuDNN.")


def _run_self_tests(names: list[str], device: int) -> tuple[list[Probe], str]:
    """The self-tests that it finished, and how it ended."""
    with tempfile.NamedTemporaryFile("r") as results:
        try:
            done = subprocess.run(
                [*SELF_TESTER, results.name, str(device), *names],
                env=os.environ | {"PYTHONPATH": own_python.search_path()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=SELF_TEST_SECONDS,
            )
        except subprocess.TimeoutExpired:
            ending = f"it did not finish in {SELF_TEST_SECONDS:.0f} s"
        else:
            last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"its process exited with status {done.returncode}. {last_words}".strip()
            if done.returncode < 0:
                ending = f"its process died: {signal.strsignal(-done.returncode)}"
        return [msgspec.json.decode(line, type=Probe) for line in results], ending


def _self_tests(device: int) -> Iterator[Probe]:
    """In another process, so that a crash is a finding too."""
    waiting = list(SELF_TESTS)
    while waiting:
        checks, ending = _run_self_tests(waiting, device)
        if len(checks) < len(waiting):
            checks.append(Probe(waiting[len(checks)], Health.PROBLEM, ending, REPORT_IT))
        yield from checks
        del waiting[: len(checks)]


def _anonymous(text: str) -> str:
    """For a public bug report. Paths on a cluster hold the user's name, and often the host's."""
    end = r"(?![\w-]|\.\w)"
    folders = [(sys.prefix, "<env>"), (os.path.expanduser("~"), "~")]
    for folder, mark in folders:
        for spelling in {folder.rstrip("/"), os.path.realpath(folder)} - {"", "/", "/usr"}:
            text = re.sub(rf"(?<![\w/.>~-]){re.escape(spelling)}{end}", mark, text)
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with contextlib.suppress(OSError, KeyError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name, mark in names.items():
        text = re.sub(rf"(?<=/){re.escape(name)}{end}", mark, text) if name else text
    return text


def _checks(device: int) -> Iterator[Probe]:
    yield from _system()
    try:
        chain = toolchain.toolchain()
    except Error as error:
        yield Probe(
            "torch", Health.PROBLEM, str(error), "Install a CUDA build of torch, 2.8 or later."
        )
        return
    yield from _libraries(chain)
    yield from _cudnn_copies()
    yield from _extension(device)
    yield from _settings()


def diagnose(device: object = None) -> Diagnosis:
    index = client.device_index(device)  # a bad one is the user's error, and no finding
    return Diagnosis([replace(c, finding=_anonymous(c.finding)) for c in _checks(index)])
