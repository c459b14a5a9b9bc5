"""The networks under torch.compile: python benchmarks/compiled.py FOLDER [PART...] [NETWORK...]

Each network is compiled once, and then gives the figures of every part, or of those named:
  names  whether every row has its eager name, and what recording adds to the step
  picks  the step with its own picks and with eager ones, which steps.py may have left in FOLDER
  replays  each layer's time in a CUDA graph's replays, over its time without a graph
cudnn.benchmark is off.
"""

from __future__ import annotations

import inspect
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import convscope
import workloads
from common import Block, Median, Work, paired_ratio, report, steps_until_precise
from convscope.bench import client
from convscope.compiled.inductor import OUTPUT_CODE
from forked import Figures, Forked, show
from replays import replays

COMPILING_SECONDS = 300
LEAST_GAIN = 0.02  # a share of less would be all noise
# Parts of a step. A tenth of a small gain is finer than what recording may cost.
PICKS_PRECISION, RECORDING_PRECISION = 0.002, 0.005
PICKS_SECONDS, RECORDING_SECONDS = 40, 120  # on a host too noisy for those
OWN, EAGER = SIDES = ("with picks", "with eager picks")
eager = partial(torch.compiler.set_stance, "force_eager")


@contextmanager
def unwatched() -> Iterator[None]:
    """As before the first block, when nothing looks at Inductor's graphs."""
    kind: Any = sys.modules[OUTPUT_CODE].CompiledFxGraph
    with mock.patch.object(kind, "__call__", inspect.unwrap(kind.__call__)):
        yield


def recorded(step: Work) -> convscope.Recording:
    with convscope.record() as recording:
        step()
    return recording


def with_margin(name: str, figure: Median) -> Figures:
    return {name: figure.value, f"{name}, margin": figure.margin}


def names(step: Work, _: Path) -> Figures:
    def sites(recording: convscope.Recording) -> set[object]:
        return {(r.layer, r.pass_, r.problem.input, r.problem.weight) for r in recording}

    with eager():
        wanted = sites(recorded(step))
    recording = recorded(step)
    found = sites(recording)
    for line in (*recording.notes, *list(found ^ wanted)[:6]):
        print(line, flush=True)
    blocks: dict[str, Block] = {"plain": unwatched, "recorded": convscope.record}
    samples = steps_until_precise(step, blocks, RECORDING_PRECISION, RECORDING_SECONDS)
    return {
        "compiled rows": sum(row.compiled for row in recording),
        "rows without their eager name": len(found - wanted),
        "eager rows that are missing": len(wanted - found),
        **with_margin("recorded step / step", paired_ratio(samples, "recorded", "plain")),
        "turns of recording": len(samples["plain"]),
    }


def picks(step: Work, eager_picks: Path) -> Figures:
    own = convscope.tune(recorded(step))
    if not eager_picks.exists():
        with eager():
            recording = recorded(step)
        convscope.tune(recording, output=eager_picks)
    blocks: dict[str, Block] = {
        "plain": unwatched,
        OWN: partial(convscope.apply, own, strict=True),
        EAGER: partial(convscope.apply, eager_picks),
    }
    with convscope.apply(eager_picks) as applied:
        step()
    print(applied, flush=True)
    samples = steps_until_precise(step, blocks, PICKS_PRECISION, PICKS_SECONDS)
    figures = {
        "compiled, ms": statistics.median(samples["plain"]),
        "turns of picks": len(samples["plain"]),
        "compiled calls with an eager pick": applied.share or 0,
    }
    for side in SIDES:
        figures |= with_margin(f"{side} / compiled", paired_ratio(samples, side, "plain"))
    plain, carried = (paired_ratio(samples, side, OWN) for side in ("plain", EAGER))
    if (gain := plain.value - 1) > max(LEAST_GAIN, plain.margin):
        share = Median(1 - (carried.value - 1) / gain, carried.margin / gain)
        figures |= with_margin("eager picks' share of the gain", share)
    return figures


# Each gets the compiled step, and where steps.py leaves the network's picks.
PARTS: dict[str, Callable[[Work, Path], Figures]] = {
    "names": names,
    "picks": picks,
    "replays": replays,
}


def comparing(parts: Iterable[str], name: str, results: Path) -> Iterator[Figures]:
    workload = workloads.build(name)
    getattr(workload.model, "decoder", workload.model).compile()
    for _ in range(2):
        workload.step()
    torch.cuda.empty_cache()
    with client.borrow(None):  # the worker starts while the others compile
        pass
    yield {}
    figures: Figures = {}
    for part in parts:
        try:
            figures |= PARTS[part](workload.step, results / f"{name}.json")
        except Exception:  # the compiling is too dear to lose the other parts
            traceback.print_exc()
    yield figures


def ready(results: Path, networks: list[str], parts: Iterable[str] = PARTS) -> dict[str, Forked]:
    work = partial(comparing, parts)
    processes = {name: Forked(work, name, results, results / name) for name in networks}
    deadline = time.monotonic() + COMPILING_SECONDS
    for name in networks:
        if not processes[name].gets_ready(max(deadline - time.monotonic(), 0)):
            print(f"{name} did not compile within {COMPILING_SECONDS} s", flush=True)
            del processes[name]
    return processes


def main(folder: str, *words: str) -> None:
    parts = [word for word in words if word in PARTS] or list(PARTS)
    networks = [word for word in words if word not in PARTS] or workloads.NETWORKS
    table = []
    for network, process in ready(Path(folder), networks, parts).items():
        table.append(process.figures())
        show(network, table[-1])
    for side in SIDES:
        if gains := [1 / row[key] for row in table if (key := f"{side} / compiled") in row]:
            report(f"compiled / {side}, over {len(gains)}", statistics.geometric_mean(gains))


if __name__ == "__main__":
    main(*sys.argv[1:])
