"""Real networks from other people's libraries, with random weights, at sizes that keep a GPU busy.

As a script it is an ordinary job: python benchmarks/workloads.py sd_vae
It needs diffusers, monai, transformers and torchvision.
"""

from __future__ import annotations

import argparse
import fcntl
import importlib
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

CONVOLUTION_OPERATORS = ("aten::_convolution", "aten::convolution_backward")
GPU_EVENTS = ("kernel", "gpu_memset", "gpu_memcpy")
Step = Callable[[], Tensor]


@dataclass
class Workload:
    model: nn.Module
    step: Step


def _first(output: Any) -> Tensor:
    while not isinstance(output, Tensor):
        output = next(iter(output.values())) if isinstance(output, dict) else output[0]
    return output


def inference(model: nn.Module, x: Tensor, method: str = "__call__") -> Workload:
    return Workload(model.eval(), torch.no_grad()(lambda: _first(getattr(model, method)(x))))


def training(model: nn.Module, x: Tensor, dtype: torch.dtype = torch.bfloat16) -> Workload:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)

    def step() -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            output = _first(model(x))
        torch.autograd.backward(output.float().square().mean())
        optimizer.step()
        return output.detach()

    return Workload(model, step)


def sd_vae(kind: Any) -> Workload:
    model = kind(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
    )
    return inference(model.bfloat16().decoder, torch.randn(1, 4, 128, 128).bfloat16())


def wan_vae(kind: Any) -> Workload:
    return inference(kind().bfloat16(), torch.randn(1, 16, 3, 60, 104).bfloat16(), "decode")


def nnunet(kind: Any) -> Workload:
    model = kind(3, 1, 3, [3] * 6, [1] + [2] * 5, [2] * 5)
    return training(model, torch.randn(2, 1, 128, 128, 128), torch.float16)


def hifigan(kind: Any) -> Workload:
    config = kind.config_class(upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4])
    return inference(kind(config).half(), torch.randn(16, 800, 80).half())


def wav2vec2(kind: Any) -> Workload:
    config = kind.config_class(layerdrop=0.0, apply_spec_augment=False)
    return training(kind(config).eval(), torch.randn(32, 160000))


def vision(
    kind: Any,
    *,
    batch: int = 256,
    layout: torch.memory_format = torch.channels_last,
    train: bool = True,
) -> Workload:
    x = torch.randn(batch, 3, 224, 224).contiguous(memory_format=layout)
    return training(kind().train(train).to(memory_format=layout), x)


# Each one's class, and what makes a workload of it.
ALL: dict[str, tuple[str, Callable[[Any], Workload]]] = {
    "sd_vae": ("diffusers.AutoencoderKL", sd_vae),
    "wan_vae": ("diffusers.AutoencoderKLWan", wan_vae),
    "nnunet": ("monai.networks.nets.DynUNet", nnunet),
    "hifigan": ("transformers.SpeechT5HifiGan", hifigan),
    "wav2vec2": ("transformers.Wav2Vec2Model", wav2vec2),
    "resnet50": ("torchvision.models.resnet50", vision),
    # Not in training mode, whose stochastic depth would make the steps differ.
    "convnext": ("torchvision.models.convnext_tiny", partial(vision, train=False)),
    "efficientnet": (
        "torchvision.models.efficientnet_b0",
        partial(vision, layout=torch.contiguous_format),
    ),
    "host_bound": ("torchvision.models.resnet50", partial(vision, batch=8)),
}
NETWORKS = [name for name in ALL if name != "host_bound"]


def class_of(name: str) -> Any:
    module, _, attribute = ALL[name][0].rpartition(".")
    return getattr(importlib.import_module(module), attribute)


def build(name: str) -> Workload:
    kind = class_of(name)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return ALL[name][1](kind)


def captured(step: Callable[[], object], warmup: int = 2) -> torch.cuda.CUDAGraph:
    """As PyTorch's manual has it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()  # type: ignore[no-untyped-call]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(warmup):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph


def wall_us(step: Callable[[], object], rounds: int = 3, steps: int = 3) -> float:
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        samples.append(1e6 * (time.perf_counter() - start) / steps)
    return statistics.median(samples)


def profiled_convolution_us(step: Callable[[], object], steps: int = 3) -> float:
    """The union of the kernels that a step's convolution operators launch, by torch's own trace."""
    torch.cuda.synchronize()
    with torch.profiler.profile() as profiler:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        with open(f"{folder}/trace.json") as file:
            events = json.load(file)["traceEvents"]
    calls = [e for e in events if e.get("cat") == "cpu_op" and e["name"] in CONVOLUTION_OPERATORS]
    inside = {
        e["args"]["External id"]
        for e in events
        if e.get("cat") == "cpu_op"
        and any(c["tid"] == e["tid"] and 0 <= e["ts"] - c["ts"] < c["dur"] for c in calls)
    }
    kernels = [
        e for e in events if e.get("cat") in GPU_EVENTS and e["args"].get("External id") in inside
    ]
    total = covered = 0.0
    for start, end in sorted((e["ts"], e["ts"] + e["dur"]) for e in kernels):
        total += max(end - max(start, covered), 0)
        covered = max(covered, end)
    return total / steps


def to_channels_last(model: nn.Module) -> None:
    for weight in model.parameters():
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.dim()):
            weight.data = weight.data.to(memory_format=layout)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=ALL)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--measure", choices=("wall", "all"), help="print figures after the steps")
    options = parser.parse_args()
    class_of(options.name)
    # With this, many jobs can do their slow imports at once, and then have the GPU in turn.
    if lock := os.environ.get("GPU_LOCK"):
        fcntl.flock(os.open(lock, os.O_RDONLY), fcntl.LOCK_EX)
    workload = build(options.name)
    if options.channels_last:
        to_channels_last(workload.model)
    workload.step()
    torch.cuda.synchronize()
    print("first_step_done", time.time(), flush=True)
    for _ in range(options.steps - 1):
        workload.step()
    if options.measure:
        print("wall_us", wall_us(workload.step), flush=True)
    if options.measure == "all":
        print("convolution_us", profiled_convolution_us(workload.step), flush=True)


if __name__ == "__main__":
    main()
