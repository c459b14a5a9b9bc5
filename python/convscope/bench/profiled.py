"""What csrc/program is for cuDNN's algorithms, this is for those that need torch.

It takes the same arguments and prints the same table. Its candidate runs in this very process, so
that a tool around it sees the launches.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import statistics
import sys
from typing import TYPE_CHECKING, Any

from convscope.bench.protocol import Failed, Sampling, Timing
from convscope.errors import Error
from convscope.native import extension
from convscope.native.flags import Flags
from convscope.values.ids import Selector
from convscope.values.problem import Problem

if TYPE_CHECKING:
    from convscope.bench.local import LocalBench

SAMPLES, BUDGET_US = 45, 20_000  # the defaults in csrc/gpu/timer.h


def _arguments() -> tuple[argparse.Namespace, Problem]:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--algorithm", type=Selector.parse, required=True)
    parser.add_argument("--iterations", type=int, default=1)
    parser.add_argument("--device", type=int, default=0)
    for switch in ("--cold", "--json", "--no-timing", "--no-memory-caching"):
        parser.add_argument(switch, action="store_true")
    settings, rest = parser.parse_known_args()
    names = [flag.removeprefix("--").replace("-", "_") for flag in rest[::2]]
    return settings, Problem.from_dict(dict(zip(names, rest[1::2], strict=False)))


def _summary(timing: Timing) -> dict[str, object]:
    samples = timing.samples_us
    low, median, high = statistics.quantiles(samples * 2, method="inclusive")
    return {
        "median_us": median,
        "spread_us": high - low,
        "host_us": timing.host_us,
        "samples_us": samples,
    }


def _measure(bench: LocalBench, settings: argparse.Namespace) -> dict[str, Any]:
    result: dict[str, Any] = {"id": settings.algorithm, "status": "ok", "reason": None}
    result |= {"workspace": None, "error": None, "notes": [], "timing": None}
    try:
        built = bench.build(selector=settings.algorithm)
        result["id"] = built.id
        verdict = bench.check(algorithm=built.id)
        result |= {"error": verdict.error, "notes": [*built.notes, *verdict.notes]}
        if verdict.fault:
            result |= {"status": "wrong", "reason": verdict.fault}
        if not settings.no_timing:
            sampling = Sampling(SAMPLES, BUDGET_US, settings.cold)
            result["timing"] = _summary(bench.time(algorithm=built.id, sampling=sampling))
            result["workspace"] = bench.memory(algorithm=built.id)
        bench.launch_for_profiler(algorithm=built.id, times=settings.iterations)
    except Failed as failure:
        result |= {"status": str(failure.status), "reason": failure.detail}
    return result


def _row(*cells: object) -> str:
    return "{:<46} {:>10} {:>9} {:>8} {:>12}".format(*cells)


def _print(result: dict[str, Any]) -> None:
    timing = result["timing"]
    times = [
        f"{timing[f'{name}_us']:.2f}" if timing else "-" for name in ("median", "spread", "host")
    ]
    workspace = "-" if result["workspace"] is None else result["workspace"]
    print(_row("algorithm", "median us", "spread us", "host us", "workspace B"))
    print(_row(result["id"], *times, workspace), "", result["status"])
    if result["reason"]:
        print("   ", result["reason"])


def main() -> int:
    settings, problem = _arguments()
    if settings.no_memory_caching:  # within torch's large blocks, a stray access goes unseen
        os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    from convscope.bench.local import LocalBench
    from convscope.bench.server import start_gpu

    name = start_gpu(settings.device)[0] if settings.device >= 0 else "cpu"
    here = extension.environment(name)
    if not settings.json:
        print(
            f"{problem}\nmeasured on {here}, {'cold' if settings.cold else 'warm'} L2", flush=True
        )
    result = _measure(LocalBench(problem, settings.device, Flags(), here), settings)
    if settings.json:
        head = {"environment": dataclasses.asdict(here), "problem": problem.to_dict()}
        print(json.dumps(head | {"candidates": [result]}))
    else:
        _print(result)
    return int(result["status"] != "ok")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Error as error:
        sys.exit(f"convscope: {error}")
