"""Tuned picks against PyTorch's two modes and against timing every listed candidate.

python benchmarks/tuning.py deepbench.csv [EVERY_NTH_PROBLEM]
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from typing import Any

import torch

import convscope
from common import FreshProcesses, much_slower, real_call, report, seconds
from convscope import AlgorithmId, Problem
from convscope.bench import client
from convscope.bench.remote import RemoteBench
from convscope.results.comparison import Choice
from convscope.results.problem_files import Job, workload
from convscope.search.listing import list_on
from convscope.search.observing import fill_in_times, observe
from convscope.search.search import Search
from convscope.values.problem import PASSES


def autotuned(problems: list[Any]) -> list[Any]:
    torch.backends.cudnn.benchmark = True
    with convscope.record() as recording:
        total = sum(seconds(real_call(Problem.from_dict(problem))) for problem in problems)
    return [[row.algorithm for row in recording], total]


def tuned(problems: list[Any]) -> list[Any]:
    """The time includes starting the worker process."""
    parsed = list(map(Problem.from_dict, problems))
    start = time.perf_counter()
    table = {pick.problem: pick.algorithm for pick in convscope.tune(parsed)}
    return [[table[problem] for problem in parsed], time.perf_counter() - start]


def retimed(worker: client.Worker, problem: Problem, picks: dict[str, str]) -> dict[str, Choice]:
    bench = RemoteBench(worker, Job(problem), patience=60)
    search = Search(bench)
    for candidate in list_on(bench, route_engines=0):
        if candidate.allowed and not candidate.detail:
            search.probe(candidate.id)
    search.retime(search.finalists(), rounds=2, samples=3)
    best = next(candidate for candidate in search.ranked() if search.verify(candidate))
    choices = {
        name: Choice(AlgorithmId(pick)) for name, pick in (picks | {"every": best.id}).items()
    }
    choices["heuristic"] = observe(search, benchmark=False)
    fill_in_times(search, list(choices.values()))
    return choices


def main(path: str, every: str = "1") -> None:
    shapes = dict.fromkeys(job.problem for job in workload(path).jobs)
    problems = [shape.replace(pass_=name) for shape in shapes for name in PASSES][:: int(every)]
    data = [problem.to_dict() for problem in problems]
    fresh = FreshProcesses(__file__, 2)
    theirs, their_seconds = fresh.call(autotuned, data)
    ours, our_seconds = fresh.call(tuned, data)
    report(f"benchmark=True on {len(problems)} problems, s", their_seconds)
    report("tune / benchmark=True, tuning time", our_seconds / their_seconds)
    report("picks that are not cuDNN engines", sum(not pick.startswith("eng") for pick in ours))

    times: dict[str, list[float]] = {}
    slower = 0
    os.environ["CUDA_CACHE_PATH"] = fresh.cache(0)  # re-timing need not compile everything again
    with client.borrow(None) as worker:
        for problem, our_pick, their_pick in zip(problems, ours, theirs, strict=True):
            choices = retimed(worker, problem, {"tuned": our_pick, "benchmark": their_pick})
            for name, choice in choices.items():
                times.setdefault(name, []).append(choice.time_us or 0)
            if much_slower(times["tuned"][-1], min(times["benchmark"][-1], times["heuristic"][-1])):
                slower += 1
                print(problem, {name: (c.algorithm, c.time_us) for name, c in choices.items()})
    mean = {name: statistics.geometric_mean(values) for name, values in times.items()}
    report("tuned / best of every listed candidate", mean["tuned"] / mean["every"])
    report("benchmark=True / tuned", mean["benchmark"] / mean["tuned"])
    report("benchmark=False / tuned", mean["heuristic"] / mean["tuned"])
    report("problems over 3% and 1 us slower than either", slower)


if __name__ == "__main__":
    main(*sys.argv[1:])
