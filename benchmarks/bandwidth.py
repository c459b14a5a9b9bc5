"""Our layout and bias kernels against a plain copy: python benchmarks/bandwidth.py

Times are the kernels' own, by torch.profiler, inside real calls of a 1x1 convolution.
"""

from __future__ import annotations

import statistics
from collections import defaultdict

import torch

import convscope
from common import Work, report, seconds
from convscope.bench.measures import device_events

CALLS = 5
# From 64 MiB in a 16-bit type: 1-D to 3-D, with round and odd sides and channels.
SHAPES = [
    (16, 32, 65536),
    (16, 256, 8193),
    (4, 512, 31999),
    (1, 128, 512, 512),
    (1, 256, 1024, 1024),
    (256, 672, 14, 14),
    (640, 1152, 7, 7),
    (64, 24, 149, 149),
    (32, 100, 113, 97),
    (48, 3, 512, 512),
    (2, 32, 128, 128, 128),
    (1, 96, 5, 241, 417),
]


def kernels_us(work: Work, name: str) -> list[float]:
    """The median time of each launch in a call that has this in its name."""
    work()
    times = [us for kernel, us in device_events(lambda: seconds(work, CALLS)) if name in kernel]
    each = len(times) // CALLS
    assert each and len(times) == each * CALLS, (name, len(times))
    return [statistics.median(times[i::each]) for i in range(each)]


def shares_of_a_copy(shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, float]:
    channels, rank = shape[1], len(shape) - 2
    x = torch.randn(shape, device="cuda", dtype=dtype)
    w, bias = x.new_ones(channels, channels, *[1] * rank), x.new_ones(channels)
    rest = ([1] * rank, [0] * rank, [1] * rank, False, [0] * rank, 1)
    (copy,) = kernels_us(x.clone, "")

    def forward(x: torch.Tensor, route: str, name: str) -> list[float]:
        with convscope.force(f"route:{route}/route:matmul", check=False):
            return kernels_us(lambda: torch.convolution(x, w, bias, *rest), name)

    def gradient(x: torch.Tensor) -> float:
        backward, mask = torch.ops.aten.convolution_backward, [False, True, True]
        with convscope.force("route:bias/route:matmul", check=False):
            return sum(kernels_us(lambda: backward(x, x, w, [channels], *rest, mask), "sum_bias"))

    there, back = forward(x, "relayout", "convscope_transpose")
    shares = {"to channels-last": copy / there, "back, with the bias": copy / back}
    layouts = {"contiguous": x}
    if rank > 1:
        layouts["channels-last"] = x.movedim(1, -1).contiguous().movedim(-1, 1)
    for layout, tensor in layouts.items():
        shares[f"bias add, {layout}"] = copy / forward(tensor, "bias", "add_bias")[0]
        shares[f"bias gradient, {layout}"] = copy / 2 / gradient(tensor)  # it only reads
    return shares


def main() -> None:
    every = defaultdict(list)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        for shape in SHAPES:
            shares = shares_of_a_copy(shape, dtype)
            print(dtype, shape, *(f"{share:.2f}" for share in shares.values()), flush=True)
            for kernel, share in shares.items():
                every[kernel].append(share)
    for kernel, values in every.items():
        report(f"{kernel}: median share of a copy's bandwidth", statistics.median(values))
        report(f"{kernel}: least", min(values))


if __name__ == "__main__":
    main()
