"""Whole steps with picks against benchmark=True: python benchmarks/steps.py FOLDER [NETWORK...]

The picks and the compile caches are left in FOLDER, for compiled.py and auto.py.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path

import torch

import convscope
import workloads
from common import Block, peak_mib, report, seconds, steps_in_turn
from forked import Figures, Forked, show


def loading_libraries(name: str, _: Path) -> Iterator[Figures]:
    """The first process to read them from the disk is slower than the rest."""
    seconds(workloads.build(name).step)
    yield {}
    yield {}


def tuning(name: str, results: Path) -> Iterator[Figures]:
    step = workloads.build(name).step
    yield {}
    first = seconds(step)
    with convscope.record() as recording:
        step()
    torch.cuda.empty_cache()
    tune = partial(convscope.tune, recording, output=results / f"{name}.json")
    yield {"first step, benchmark=False, s": first, "tuning, s": seconds(tune)}


def first_step(step: workloads.Step, picks: Path) -> float:
    """Loading the extension and the picks counts."""
    with ExitStack() as stack:
        return seconds(lambda: (stack.enter_context(convscope.apply(picks, strict=True)), step()))


def after_tuning(name: str, results: Path) -> Iterator[Figures]:
    step = workloads.build(name).step
    yield {}
    yield {"first step, picks, s": first_step(step, results / f"{name}.json")}


def comparing(name: str, results: Path) -> Iterator[Figures]:
    step, picks = workloads.build(name).step, results / f"{name}.json"
    yield {}
    figures = {"first step, picks, empty caches, s": first_step(step, picks)}
    torch.backends.cudnn.benchmark = True
    figures["autotuner, s"] = seconds(step) - seconds(step)
    blocks: dict[str, Block] = {
        "benchmark=True": nullcontext,
        "picks": partial(convscope.apply, picks, strict=True),
    }
    figures |= steps_in_turn(step, blocks)
    for side, block in blocks.items():
        with block():
            figures[f"{side}, MiB"] = peak_mib(step)
    yield figures


def main(folder: str, *names: str) -> None:
    results, table = Path(folder), {}
    with tempfile.TemporaryDirectory() as empty:
        warming = Forked(loading_libraries, "host_bound", results, Path(empty, "unused"))
        processes = {
            name: [
                Forked(tuning, name, results, results / name),
                Forked(after_tuning, name, results, results / name),
                Forked(comparing, name, results, Path(empty, name)),
            ]
            for name in names or workloads.NETWORKS
        }
        assert all(process.gets_ready() for own in processes.values() for process in own)
        assert warming.gets_ready()
        warming.figures()
        for name, own in processes.items():
            table[name] = {k: v for process in own for k, v in process.figures().items()}
            show(name, table[name])

    def ratios(above: str, below: str) -> list[float]:
        return [figures[above] / figures[below] for figures in table.values()]

    def total(key: str) -> float:
        return sum(figures[key] for figures in table.values())

    gains = ratios("benchmark=True, ms", "picks, ms")
    report("step, benchmark=True / picks", statistics.geometric_mean(gains))
    report("the smallest gain", min(gains))
    report("the most memory, picks / stock", max(ratios("picks, MiB", "benchmark=True, MiB")))
    report("tuning / autotuner", total("tuning, s") / total("autotuner, s"))
    for key in ("first step, picks, s", "first step, picks, empty caches, s"):
        report(f"{key} / stock, in all", total(key) / total("first step, benchmark=False, s"))
        report(f"{key} / stock, at most", max(ratios(key, "first step, benchmark=False, s")))


if __name__ == "__main__":
    main(*sys.argv[1:])
