"""The first build on two cores, and --help. Needs no GPU: python benchmarks/startup.py"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time

from common import report


def command_seconds(*arguments: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    helps = [command_seconds("-m", "convscope", "--help") for _ in range(9)]
    report("convscope --help, s", statistics.median(helps))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CONVSCOPE_CACHE"] = cache
        build = command_seconds("-c", "from convscope.native import extension; extension.load()")
    report("first build on two cores, s", build)
