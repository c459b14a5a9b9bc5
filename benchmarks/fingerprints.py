"""How fast the check's kernels read, beside a copy: python benchmarks/fingerprints.py

Times are the profiler's, and the median of several. A copy's bytes count twice.
"""

from __future__ import annotations

import statistics

import torch
from torch import Tensor

import convscope
from common import STEPS_PAST_FINGERPRINTS, Work, report

CALLS = 8


def kernel_us(work: Work, kernel: str) -> float:
    with torch.profiler.profile() as profiler:
        for _ in range(CALLS):
            work()
        torch.cuda.synchronize()
    return float(statistics.median(e.device_time for e in profiler.events() if kernel in e.name))


def compare(name: str, x: Tensor) -> None:
    """The convolution's result is as large as its input, and has its layout."""
    weight = x.new_ones(x.shape[1], x.shape[1], 1, 1)
    size = x.numel() * x.element_size()
    source, target = (torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2))
    copy_us = kernel_us(lambda: target.copy_(source), "Memcpy DtoD")
    with convscope.record(check=True):
        torch.conv2d(x, weight)
        fingerprint_us = kernel_us(lambda: torch.conv2d(x, weight), "convscope_check_fingerprint")
        for _ in range(STEPS_PAST_FINGERPRINTS):
            torch.conv2d(x[:1], weight)
        scan_us = kernel_us(lambda: torch.conv2d(x, weight), "convscope_check_scan")
    report(f"{name}: copy, TB/s", 2 * size / copy_us / 1e6)
    report(f"{name}: scan / copy", copy_us / 2 / scan_us)
    report(f"{name}: fingerprints / copy", copy_us / fingerprint_us)


def main() -> None:
    def made(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, device="cuda", dtype=dtype)

    compare("bfloat16, 392 MiB", made(256, 256, 56, 56))
    compare("the same, channels-last", made(256, 56, 56, 256).permute(0, 3, 1, 2))
    compare("channels-last, 25 MiB", made(256, 14, 14, 256).permute(0, 3, 1, 2))
    compare("float32, 392 MiB", made(128, 256, 56, 56, dtype=torch.float32))
    compare("3 channels, last, 74 MiB", made(256, 224, 224, 3).permute(0, 3, 1, 2))


if __name__ == "__main__":
    main()
