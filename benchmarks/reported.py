"""Picks against benchmark=True on convolutions that people reported as slow.

python benchmarks/reported.py [PROBLEMS.json] [FRESH_RUNS]
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time

import torch

import convscope
from common import FreshProcesses, device_us, much_slower, real_call, report
from convscope import Picks, Problem
from convscope.bench import client
from convscope.results.problem_files import workload
from convscope.values.problem import canonical

REPORTED = os.path.join(os.path.dirname(__file__), "problems", "reported.json")


def problems_in(path: str) -> list[Problem]:
    return [job.problem for job in workload(path).jobs]


def autotuned(path: str, cache: str) -> list[float]:
    os.environ["CUDA_CACHE_PATH"] = cache  # compiling is not timed here, so the runs may share it
    torch.backends.cudnn.benchmark = True
    return [device_us(real_call(problem)) for problem in problems_in(path)]


def applied(path: str, *files: str) -> list[list[float]]:
    times = []
    for file in files:
        with convscope.apply(file, strict=True):
            times.append([device_us(real_call(problem)) for problem in problems_in(path)])
    return times


def main(path: str = REPORTED, runs: str = "5") -> None:
    problems = problems_in(path)
    fresh = FreshProcesses(__file__, int(runs))
    with tempfile.TemporaryDirectory() as folder:
        files = f"{folder}/all.json", f"{folder}/no_fft.json"
        start = time.perf_counter()
        picks = convscope.tune(problems, output=files[0], allow_nan_spread=True)
        report("tuning, s", time.perf_counter() - start)
        picks.save(files[1])
        # These are the routes that may spread a NaN.
        spreading = ("route:fft", "route:fold", "route:space_to_depth")
        if again := [pick.problem for pick in picks if pick.algorithm.startswith(spreading)]:
            convscope.tune(again, output=files[1])
        table = {pick.problem: pick.algorithm for pick in Picks.load(files[0])}
        ours, without_fft = applied(path, *files)
    client.stop_all()
    torch.cuda.empty_cache()
    autotuner_runs = [fresh.call(autotuned, path, fresh.cache(0)) for _ in range(int(runs))]
    theirs = list(map(statistics.median, zip(*autotuner_runs, strict=True)))

    for problem, before, after, no_fft in zip(problems, theirs, ours, without_fft, strict=True):
        print(
            f"{problem.name:<10} {problem.pass_:<16}{before:>10.1f}{after:>10.1f}{no_fft:>10.1f}"
            f" us {before / after:>6.2f}x  {table[canonical(problem)]}"
        )
    mean = statistics.geometric_mean
    report("benchmark=True / picks", mean(theirs) / mean(ours))
    report("the same without FFT or any route that spreads NaN", mean(theirs) / mean(without_fft))
    report("problems over 3% and 1 us slower", sum(map(much_slower, ours, theirs)))


if __name__ == "__main__":
    main(*sys.argv[1:])
