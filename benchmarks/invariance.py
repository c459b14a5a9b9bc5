"""What batch-invariant picks do to ResNet-50: python benchmarks/invariance.py [DTYPE...]"""

from __future__ import annotations

import contextlib
import sys
import time
from functools import partial

import torch
from torch import Tensor, nn

import convscope
from common import convolution_us, report
from zoo import Job

BATCH = 64
TUNING_SECONDS = 120


def layer_inputs(model: nn.Module, x: Tensor) -> dict[nn.Module, Tensor]:
    seen: dict[nn.Module, Tensor] = {}
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda m, a: seen.update({m: a[0]}))
                )
        model(x)
    return seen


def varying_layers(inputs: dict[nn.Module, Tensor]) -> int:
    """On real activations, at every batch size. Each batch is the end of the largest."""
    count = 0
    for layer, x in inputs.items():
        whole = layer(x)
        differs = [(layer(x[-size:]) != whole[-size:]).any() for size in range(1, BATCH)]
        count += bool(torch.stack(differs).any())
    return count


def prepare(dtype: str) -> tuple[nn.Module, Tensor]:
    job = Job("resnet50", BATCH, channels_last=dtype != "float32")
    kind = getattr(torch, dtype)
    return job.model.to(kind).eval().requires_grad_(False), job.batch.to(kind)


def tuned(dtype: str, model: nn.Module, x: Tensor) -> convscope.Picks:
    with convscope.record(model) as recording:
        model(x)
    start = time.perf_counter()
    picks = convscope.tune(recording, batch_invariant=True, budget=TUNING_SECONDS)
    report(f"{dtype}: tuning {len(picks)} picks, s", time.perf_counter() - start)
    return picks


def sameness(dtype: str, model: nn.Module, x: Tensor, picks: convscope.Picks) -> None:
    inputs = layer_inputs(model, x)
    with convscope.apply(picks) as applied:
        report(f"{dtype}: of {len(inputs)} layers, vary with picks", varying_layers(inputs))
    report(f"{dtype}: problems with no pick", len(applied.unseen))


def cost(dtype: str, model: nn.Module, x: Tensor, picks: convscope.Picks) -> None:
    for batch in (1, 8, BATCH):
        step = partial(model, x[:batch])
        step()
        stock = convolution_us(step)
        with convscope.apply(picks):
            step()
            held = convolution_us(step)
        report(f"{dtype}, batch {batch}: convolutions with picks / stock", held / stock)


def main() -> None:
    for dtype in sys.argv[1:] or ("float32", "bfloat16"):
        model, x = prepare(dtype)
        report(
            f"{dtype}: layers that vary in stock PyTorch", varying_layers(layer_inputs(model, x))
        )
        picks = tuned(dtype, model, x)
        sameness(dtype, model, x, picks)
        cost(dtype, model, x, picks)


if __name__ == "__main__":
    main()
