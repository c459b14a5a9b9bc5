"""How well timings repeat, and agree with the standalone program's: python benchmarks/timer.py"""

from __future__ import annotations

import json
import statistics
import subprocess
from typing import Any

import convscope
from common import report
from convscope import Problem
from convscope.tasks.profile import command_for

HALF: dict[str, Any] = {"dtype": "bfloat16", "layout": "channels_last"}
PROBLEMS = [
    Problem((64, 64, 56, 56), (64, 64, 3, 3), padding=1, **HALF),
    Problem((64, 256, 14, 14), (256, 256, 3, 3), padding=1, pass_="backward_data", **HALF),
    Problem((64, 512, 28, 28), (128, 512, 1, 1), pass_="backward_filter", **HALF),
    Problem((32, 64, 56, 56), (64, 64, 3, 3), padding=1),
    Problem((64, 3, 224, 224), (64, 3, 7, 7), stride=2, padding=3),
]
REPEATS = 8


def width(times: list[float]) -> float:
    return 100 * (max(times) / min(times) - 1)


if __name__ == "__main__":
    widths, gaps = [], []
    for problem in PROBLEMS:
        runs = [convscope.find(problem, algorithms="tensor_core")[0] for _ in range(REPEATS)]
        times = [run.time_us or 0 for run in runs]
        output = subprocess.check_output(command_for(problem, runs[0].id, as_json=True))
        standalone = json.loads(output)["candidates"][0]["timing"]["median_us"]
        widths.append(width(times))
        gaps.append(100 * abs(standalone / statistics.median(times) - 1))
        print(f"{problem}: {times} us; standalone {standalone:.2f}")
    report(f"widest range of {REPEATS} separate find calls, %", max(widths))
    report("largest gap between the program and find, %", max(gaps))
