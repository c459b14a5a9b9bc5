"""What several test files share. The reference is torch's own CPU convolution in float64."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

import forked_python
from common import on_fresh_thread as on_fresh_thread
from convscope import Picks, Problem, Section
from convscope.native import extension, versions
from convscope.native.toolchain import toolchain
from convscope.values.problem import PASSES

SAMPLES = Path(__file__).parent / "samples"
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "tf32": 3e-3, "float16": 5e-3, "bfloat16": 3e-2}


def python(*arguments, cwd=None, env=None, timeout=280, forked=False):
    return subprocess.run(
        [*(forked_python.command() if forked else [sys.executable]), *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=timeout,
    )


def run_code(code, **options):
    done = python("-c", textwrap.dedent(code), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def heap_bytes():
    """What malloc has handed out. Resident memory includes its gaps, which vary by megabytes."""

    class Counts(ctypes.Structure):  # glibc's struct mallinfo
        _fields_ = (("fields", ctypes.c_uint * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Counts
    counts = mallinfo().fields
    mapped, in_arenas = counts[4], counts[7]
    return mapped + in_arenas


@contextlib.contextmanager
def flags(benchmark=False, deterministic=False, tf32=True, enabled=True):
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark, cudnn.deterministic, cudnn.enabled
    precision = versions.conv_precision()
    cudnn.benchmark, cudnn.deterministic, cudnn.enabled = benchmark, deterministic, enabled
    versions.set_conv_precision("tf32" if tf32 else "ieee")
    try:
        yield
    finally:
        cudnn.benchmark, cudnn.deterministic, cudnn.enabled = before
        versions.set_conv_precision(precision)


class Net(nn.Module):
    """Two of its layers have the same shape."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3, padding=1), nn.Tanh()
        )
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)

    def forward(self, x):
        return self.up(self.block(self.stem(x)))


def net_and_input(device):
    torch.manual_seed(0)
    return Net().to(device), torch.randn(4, 3, 12, 12, device=device)


def ran(recording, field="algorithm"):
    return {(row.layer, row.problem.pass_): getattr(row, field) for row in recording}


def forced(recording):
    return {
        (r.layer, r.problem.pass_): r.algorithm.without_inner
        for r in recording
        if r.chosen == "forced"
    }


def tensors_for(problem, device):
    """Input, weight, bias and output gradient."""
    generator = torch.Generator().manual_seed(0)
    made = []
    for shape in (problem.input, problem.weight, problem.output[1:2], problem.output):
        tensor = torch.randn(shape, generator=generator).to(device, getattr(torch, problem.dtype))
        if problem.layout == "channels_last" and len(shape) > 3:
            tensor = tensor.to(
                memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d
            )
        made.append(tensor)
    return made


def convolve(problem, x, w, bias=None):
    p = problem
    return torch.convolution(
        x, w, bias, p.stride, p.padding, p.dilation, p.transposed, p.output_padding, p.groups
    )


def step(problem, x, w, bias, grad):
    """The output, and the gradients of input, weight and bias."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, w, bias)]
    output = convolve(problem, *leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad)]


def reference(problem, tensors):
    return step(problem, *(tensor.cpu().double().contiguous() for tensor in tensors))


def assert_close(problem, results, expected):
    tf32 = problem.dtype == "float32" and problem.allow_tf32 and results[0].is_cuda
    for name, result, truth in zip((*PASSES, "bias"), results, expected, strict=True):
        assert result.shape == truth.shape
        # Operands are of size 1, and a result of very few elements may be near zero by chance.
        error = (result.cpu().double() - truth).norm() / (truth.norm() + 3)
        assert error < TOLERANCE["tf32" if tf32 else problem.dtype], (name, str(problem))


def random_problem(rng, **fixed):
    while True:
        rank, groups = rng.choice([1, 2, 2, 3]), rng.choice([1, 1, 1, 2, 3])
        inputs, outputs = groups * rng.randint(1, 3), groups * rng.randint(1, 3)
        transposed = rng.random() < 0.3
        kernel = [rng.choice([1, 2, 3, 3, 7, 33 if rank == 1 else 5]) for _ in range(rank)]
        stride = [rng.choice([1, 1, 2, 3, k]) for k in kernel]
        plain = rng.random() < 0.4
        fields = {
            "input": [
                rng.choice([1, 2, 3, 9]),
                inputs,
                *(rng.randint(1, [70, 18, 8][rank - 1]) for _ in kernel),
            ],
            "weight": [
                *((inputs, outputs // groups) if transposed else (outputs, inputs // groups)),
                *kernel,
            ],
            "stride": kernel if plain and rng.random() < 0.6 else stride,
            "padding": [0 if plain else rng.randint(0, 3) for _ in kernel],
            "dilation": [1 if plain else rng.choice([1, 1, 2]) for _ in kernel],
            "groups": groups,
            "transposed": transposed,
            "output_padding": [rng.randrange(s) * transposed for s in stride],
            "layout": rng.choice(["contiguous", "channels_last"]) if rank > 1 else "contiguous",
        }
        with contextlib.suppress(ValueError):
            return Problem(**fields | fixed)


def native_bench(problem, device):
    """The worker's bench, in this process."""
    torch.empty(1, device=device)  # starts CUDA, as the worker does
    return extension.module.Bench(extension.native_problem(problem), -1 if device == "cpu" else 0)


def offers(problem, device, route_engines=1):
    listing = native_bench(problem, device).candidates(legacy=False, route_engines=route_engines)
    return json.loads(listing)["candidates"]


def verdict_on(algorithm, problem, device):
    return json.loads(native_bench(problem, device).check(algorithm))


def picks_for(device, *entries, cudnn=None):
    name = "cpu" if device == "cpu" else torch.cuda.get_device_name()
    return Picks([Section(name, cudnn or toolchain().cudnn_version, list(entries))])


def kernel_names(work):
    from convscope.bench.measures import device_events

    return [name for name, _ in device_events(work) if not name.startswith(("Memset", "Memcpy"))]


def eligible_engines(problem, count):
    """Those that PyTorch may pick and that run, best-ranked first."""
    bench, found = native_bench(problem, "cuda"), []
    for entry in offers(problem, "cuda", 0):
        if len(found) < count and entry["allowed"] and "runtime_compiled" not in entry["notes"]:
            with contextlib.suppress(extension.module.Refused):
                bench.run(entry["id"], 1)
                found.append(entry["id"])
    return found
