"""Ever new shapes under apply, auto and run, on the CPU: python benchmarks/many_shapes.py"""

from __future__ import annotations

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import convscope
from common import FreshProcesses, Work, interleaved, paired_ratio, report
from convscope.native import build, recipe, versions
from convscope.native.toolchain import toolchain
from convscope.picks.cache import PickCache

SIDE, BATCHES = 100, 10
EARLY_BATCHES = 2  # by then every cache is full


def picks() -> list[convscope.Pick]:
    homes = [
        convscope.Problem((n, 1, side, side), (1, 1, 1, 1)) for n in (2, 6) for side in (8, 50)
    ]
    return [convscope.Pick(home, "route:matmul", time_us=1, heuristic_us=2) for home in homes]


def block(kind: str, folder: Path) -> contextlib.AbstractContextManager[object]:
    cudnn = toolchain().cudnn_version
    if kind == "apply":
        return convscope.apply(
            convscope.Picks([convscope.Section("cpu", cudnn, picks())]), nearby=True
        )
    built = build.built(recipe.EXTENSION).parent
    (folder / built.name).symlink_to(built)
    os.environ["CONVSCOPE_CACHE"] = str(folder)
    PickCache(folder, cudnn).add("cpu", picks())
    return convscope.auto(share=0)


def measure(kind: str) -> list[float]:
    """Peak MiB, and a seen shape's call over a plain product's: early, and at the end."""
    torch.set_num_threads(1)
    versions.backends().mkldnn.enabled = False  # which has a cache of its own
    weight, data = torch.ones(1, 1, 1, 1), torch.randn(BATCHES * SIDE * SIDE)
    seen, figures = torch.randn(2, 1, 9, 9), []

    def seconds(work: Work) -> float:
        start = time.thread_time()
        for _ in range(200):
            work()
        return time.thread_time() - start

    sides = {
        "nearby": lambda: seconds(lambda: torch.conv2d(seen, weight)),
        "peer": lambda: seconds(lambda: torch.mul(seen, weight)),
    }
    with tempfile.TemporaryDirectory() as folder, block(kind, Path(folder)):
        for batch in range(1, BATCHES + 1):
            for height in range(1, SIDE + 1):
                for width in range(1, SIDE + 1):
                    x = data[: batch * height * width].view(batch, 1, height, width)
                    torch.conv2d(x, weight)
            if batch in (EARLY_BATCHES, BATCHES):
                figures.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
                figures.append(paired_ratio(interleaved(sides, 31), "nearby", "peer").value)
    return figures


JOB = """
import time, torch
torch.set_num_threads(1)
torch.backends.mkldnn.enabled = False
weight, data = torch.ones(1, 1, 1, 1), torch.randn(400 * 400)
for batch in range(1, 16):
    for height in range(1, 101):
        for width in range(1, 101):
            torch.conv2d(data[: batch * height * width].view(batch, 1, height, width), weight)
    if batch in (7, 15):
        time.sleep(20)  # for a save
        print(open("/proc/self/statm").read().split()[1])
"""


def growth_under_run(*options: str) -> float:
    """MiB, from the 70,000th shape, by which the recording is full, to the 150,000th."""
    with tempfile.TemporaryDirectory() as name:
        folder, cudnn = Path(name), toolchain().cudnn_version
        built = build.built(recipe.EXTENSION).parent
        (folder / built.name).symlink_to(built)
        PickCache(folder, cudnn).add("cpu", picks())
        convscope.Picks([convscope.Section("cpu", cudnn, picks())]).save(folder / "picks.json")
        (folder / "job.py").write_text(JOB)
        command = [sys.executable, "-m", "convscope", "run", "--quiet", *options, "job.py"]
        environment = os.environ | {"CONVSCOPE_CACHE": name}
        early, late = subprocess.check_output(command, cwd=folder, env=environment).split()
    return (int(late) - int(early)) * resource.getpagesize() / 2**20


if __name__ == "__main__":
    processes = FreshProcesses(__file__, 2)
    for kind in ("apply", "auto"):
        early_mib, early_call, late_mib, late_call = processes.call(measure, kind)
        report(f"{kind}: growth from 20,000 to 100,000 shapes, MiB", late_mib - early_mib)
        report(f"{kind}: a seen shape's call, late / early", late_call / early_call)
    for options in (("--picks", "picks.json", "--nearby"), ("--auto", "--auto-share", "0")):
        growth = growth_under_run(*options)
        report(f"run {options[0]}: growth from 70,000 to 150,000 shapes, MiB", growth)
