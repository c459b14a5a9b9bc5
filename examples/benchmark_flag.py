"""Should benchmark be on when sizes vary? Can it be switched? What does it do to peak memory?"""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

import convscope

model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(4))).cuda()
model.requires_grad_(False)


def run(widths: list[int], benchmark: bool) -> str:
    torch.backends.cudnn.benchmark = benchmark
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with convscope.record() as recording:
        for width in widths:
            model(torch.randn(16, 64, 64, width, device="cuda"))
    torch.cuda.synchronize()
    elapsed, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated() / 2**20
    tuning = sum(row.tuning_seconds for row in recording)
    times = f"{1000 * elapsed:7.1f} ms, {1000 * tuning:7.1f} tuning"
    return f"{times}, peak {peak:4.0f} MiB, {recording[0].chosen}"


def in_turn(*phases: tuple[str, list[int], bool]) -> None:
    with ThreadPoolExecutor(1) as thread:  # a new thread starts with an empty plan cache
        for label, widths, benchmark in phases:
            result = thread.submit(run, widths, benchmark).result()
            print(f"{label:<22}benchmark={benchmark!s:<6}{result}")


for flag in (False, True):
    run([62 + flag], flag)  # loads cuDNN's kernels, which would be charged to the first case
for flag in (False, True):
    in_turn(("20 steps, one size", [64] * 20, flag))
    in_turn(("20 steps, 20 sizes", list(range(64, 84)), flag))
print()
in_turn(
    ("train", [64], False), ("validate, same size", [64], True), ("validate, new size", [96], True)
)
