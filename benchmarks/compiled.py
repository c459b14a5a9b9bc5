"""torch.compile beside picks, and picks under it: python benchmarks/compiled.py FOLDER [NETWORK...]

Eager picks are timed too where steps.py has left them in FOLDER. cudnn.benchmark is off.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch

import convscope
import workloads
from common import Block, steps_in_turn
from convscope.bench import client
from forked import Figures, Forked, show

COMPILING_SECONDS = 300


@contextmanager
def eager(picks: Path | None = None) -> Iterator[None]:
    with (
        torch.compiler.set_stance("force_eager"),
        convscope.apply(picks, strict=True) if picks else nullcontext(),
    ):
        yield


def comparing(name: str, results: Path) -> Iterator[Figures]:
    workload = workloads.build(name)
    getattr(workload.model, "decoder", workload.model).compile()
    for _ in range(2):
        workload.step()
    torch.cuda.empty_cache()
    with client.borrow(None):  # the worker starts while the others compile
        pass
    yield {}
    with convscope.record() as recording:
        workload.step()
    blocks: dict[str, Block] = {
        "eager": eager,
        "compiled": nullcontext,
        "compiled, with picks": partial(convscope.apply, convscope.tune(recording), strict=True),
    }
    if (picks := results / f"{name}.json").exists():
        blocks["picks"] = partial(eager, picks)
    yield steps_in_turn(workload.step, blocks, rounds=3)


def ready(results: Path, names: list[str]) -> dict[str, Forked]:
    processes = {name: Forked(comparing, name, results, results / name) for name in names}
    deadline = time.monotonic() + COMPILING_SECONDS
    for name in names:
        if not processes[name].gets_ready(max(deadline - time.monotonic(), 0)):
            print(f"{name} did not compile within {COMPILING_SECONDS} s", flush=True)
            del processes[name]
    return processes


if __name__ == "__main__":
    for network, process in ready(Path(sys.argv[1]), sys.argv[2:] or workloads.NETWORKS).items():
        show(network, process.figures())
