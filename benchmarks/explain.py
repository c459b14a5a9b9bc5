"""`explain` on real networks, against the same steps without convscope.

python benchmarks/explain.py FOLDER [PART[:NETWORK,...] ...]

The parts are screen, itself, layout, picks and startup. Screens, recordings and picks are left in
FOLDER, and tuning resumes from the picks that are already there.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from workloads import ALL

JOB = str(Path(__file__).resolve().with_name("workloads.py"))
EXPLAIN = ("-m", "convscope", "explain")
NO_CHANGE = ("--ban", "eng999")  # there is no such engine
ONE_DIMENSIONAL = ("hifigan", "wav2vec2")
CHANNELS_LAST = ("resnet50", "convnext")
JOBS_AT_ONCE, STARTS_AT_ONCE = 14, 4


@dataclass
class Finished:
    stdout: str
    ended: float

    def figure(self, name: str) -> float:
        return float(re.findall(rf"^{name} (\S+)$", self.stdout, re.M)[0])


def python(*arguments: str) -> Finished:
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{arguments}: {done.stderr[-1500:]}")
    return Finished(done.stdout, time.time())


def plain(name: str, *options: str, launcher: tuple[str, ...] = ()) -> Finished:
    return python(*launcher, JOB, name, "--steps", "3", *options)


def screen(name: str) -> str:
    explained = python(*EXPLAIN, "-o", f"{name}.json", JOB, name)
    lines = explained.stdout.splitlines()[1:]
    Path(f"{name}.txt").write_text("\n".join(lines) + "\n")
    step = json.loads(Path(f"{name}.json").read_text())["step"]
    alone = plain(name, "--measure", "all")
    ours = {key: step[key] / 1e3 for key in ("convolution_us", "wall_us")}
    theirs = {key: alone.figure(key) / 1e3 for key in ours}
    times = [
        f"{key[:-3]} {ours[key]:.2f} ms, alone {theirs[key]:.2f} "
        f"({ours[key] / theirs[key] - 1:+.1%})"
        for key in ours
    ]
    added = explained.ended - explained.figure("first_step_done")
    size = f"{len(lines)} lines of {max(map(len, lines))}"
    return "; ".join([size, f"ended {added:.1f} s after the first step", *times])


def tested(name: str, change: tuple[str, ...], follow: Callable[[], Finished] | None) -> str:
    """What is recommended is then done, in a process of its own."""
    start = python(*EXPLAIN, "--json", *change, JOB, name)
    answer = json.loads(start.stdout)
    test = answer["test"]
    text = (
        f"{test['verdict']}, {test['speedup']:.3f}x ({test['low']:.3f} to {test['high']:.3f}), "
        f"{test['pairs']} pairs"
    )
    if follow and any(s["basis"] == "measured" for s in answer["suggestions"]):
        before, after = plain(name, "--measure", "wall"), follow()
        speedup = before.figure("wall_us") / after.figure("wall_us")
        text += f"; recommended, and when followed {speedup:.3f}x"
    return text


def itself(name: str) -> str:
    return tested(name, NO_CHANGE, None)


def layout(name: str) -> str:
    if name in ONE_DIMENSIONAL:
        return "its filters have no such layout"
    if name in CHANNELS_LAST:
        return "it has that layout already"
    change = ("--channels-last",)
    return tested(name, change, lambda: plain(name, *change, "--measure", "wall"))


def picks(name: str) -> str:
    recording, file = f"{name}.problems.json", f"{name}.picks.json"
    python(*EXPLAIN, "-o", recording, JOB, name)
    with open(os.environ["GPU_LOCK"]) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        python("-m", "convscope", "tune", recording, "-o", file)
    run = ("-m", "convscope", "run", "-o", os.devnull, "--picks", file)
    return tested(name, ("--picks", file), lambda: plain(name, "--measure", "wall", launcher=run))


def startup(name: str) -> str:
    """How much later the first step is done."""
    delays = []
    for launcher in ((), EXPLAIN):
        start = time.time()
        delays.append(plain(name, launcher=launcher).figure("first_step_done") - start)
    return f"first step after {delays[1]:.1f} s, alone {delays[0]:.1f} s"


PARTS = {part.__name__: part for part in (screen, itself, layout, picks, startup)}


def measure(part: str, name: str) -> None:
    try:
        result = PARTS[part](name)
    except (RuntimeError, TypeError) as error:
        result = f"FAILED {error}"
    print(f"{part:<8}{name:<14}{result}", flush=True)


def main(folder: str, *parts: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    lock = os.environ.setdefault("GPU_LOCK", os.path.abspath("gpu.lock"))
    Path(lock).touch()
    work = [
        (part, name)
        for part, _, names in (text.partition(":") for text in parts or PARTS)
        for name in (names.split(",") if names else ALL)
    ]
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        list(pool.map(lambda job: measure(*job), [job for job in work if job[0] != "startup"]))
    del os.environ["GPU_LOCK"]  # waiting for it would count as start-up
    with ThreadPoolExecutor(STARTS_AT_ONCE) as pool:
        list(pool.map(lambda job: measure(*job), [job for job in work if job[0] == "startup"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
